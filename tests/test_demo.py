"""`python -m rlx_jax`, and the timer that it shares with the benchmark."""

import functools
from unittest import mock

import chex
import jax
import pytest

import rlx_jax
from rlx_jax import __main__ as demo
from rlx_jax import timing
from rlx_jax.devices import Device
from tests.support.tpu import CHIP, interpret_tpu

pytestmark = pytest.mark.any_jax
EEG_DINO = demo.examples()[0]
SMALL_LLM = demo.Example("LLM", [(1, 24, h, 16) for h in (4, 2, 2)], "bfloat16", is_causal=True)


def test_demo_prints_the_plan_the_error_and_both_times(monkeypatch, capsys):
    monkeypatch.setattr(demo, "examples", lambda: [EEG_DINO, SMALL_LLM])
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert "[1, 191, 3, 8, 25]" in printed
    for title in ("\nimplementation ", "from the reference: ok", "\nrlx_jax ", "\njax.nn xla "):
        assert printed.count(title) == 2


def test_demo_on_a_tpu_times_splash_where_it_can_run(monkeypatch, capsys):
    tpu = functools.partial(rlx_jax.explain, device=CHIP)
    outputs = []

    def once(function, *arrays):
        outputs.append(jax.block_until_ready(function(*arrays)))
        return outputs[-1], 1.0

    monkeypatch.setattr(rlx_jax, "explain", tpu)
    monkeypatch.setattr(demo, "measure", once)
    with interpret_tpu(cores=1):
        assert demo.run_example(demo.Example("", [(1, 128, 3, 1, 128)], "float32", True))
    printed = capsys.readouterr().out
    assert all(title in printed for title in ("mosaic_tpu on", "\njax.nn xla ", "\nsplash "))
    ours, xla, splash = outputs
    chex.assert_trees_all_close(ours, xla, splash, atol=1e-5)


def test_demo_says_why_a_peer_cannot_run(monkeypatch, capsys):
    splash = demo.peers(SMALL_LLM, Device("tpu", CHIP))["splash"]
    monkeypatch.setattr(demo, "peers", lambda *_: {"splash": splash})
    monkeypatch.setattr(rlx_jax, "dot_product_attention", lambda query, *_, **__: query)
    assert demo.run_example(SMALL_LLM)
    assert "splash          does not support lengths" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [0.5, float("nan")])
def test_demo_fails_on_one_wrong_element(monkeypatch, capsys, fault):
    def faulty(query, key, value, *, implementation=None, **options):
        return value if implementation == "reference" else value.at[0, 3, 1, 5].add(fault)

    monkeypatch.setattr(demo, "examples", lambda: [SMALL_LLM])
    monkeypatch.setattr(rlx_jax, "dot_product_attention", faulty)
    assert demo.main() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_wall_clock_is_the_median_after_a_warm_up(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    clock = mock.Mock(**{"perf_counter.side_effect": [0, 100, 0, 1, 0, 9, 0, 2]})
    monkeypatch.setattr(timing, "time", clock)
    assert timing.measure(lambda x: x + 1, 1, repeats=3) == (2, 2)


@pytest.mark.parametrize("kernels_overlap", [False, True])
def test_gpu_time_is_the_profilers_median_in_seconds(monkeypatch, kernels_overlap):
    milliseconds = [1.0, 9.0, 2.0]

    def profile(function, iterations):
        if iterations == 1:
            return lambda x: (function(x), milliseconds.pop())
        if kernels_overlap:
            raise RuntimeError("Kernel names are not consistent across iterations")
        return lambda x: (function(x), milliseconds)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(timing.profiler, "measure", profile)
    assert timing.measure(lambda x: x + 1, 1, repeats=3) == (2, 0.002)
