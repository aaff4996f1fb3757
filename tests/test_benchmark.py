"""The benchmark: its workload files, its check, its workers and its report."""

import json
import os
import time

import jax
import numpy as np
import pytest

from benchmarks import check, contenders, harness, tiles
from benchmarks.__main__ import main
from benchmarks.cases import Case, Result, Settings, equal_calls, run_cases
from benchmarks.contenders import OURS, TORCH, pass_function
from benchmarks.report import Run, compact_table, markdown
from benchmarks.workers import Step, run_in_workers
from benchmarks.workloads import CONFIGS, ConfigError, Workload, load_workloads

SIZES = {"batch": 4, "q_len": 12, "heads": 4, "head_dim": 8, "dtype": "float32"}
PAGED = {"interface": "cache", "page_size": 4}
FIELDS = "batch = 1, q_len = 8, heads = 2, head_dim = 8"


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(harness, "REST_SECONDS", 0)


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "workloads.toml"
    path.write_text(f"[group]\nrow = {{ {FIELDS} }}\nother = {{ {FIELDS}, causal = true }}\n")
    return path


def test_shipped_files_load_with_their_defaults():
    assert set(load_workloads(CONFIGS / "cpu.toml")) == {"short", "long"}
    assert sum(map(len, load_workloads(CONFIGS / "models.toml").values())) == 40
    assert len(load_workloads(CONFIGS / "scaling.toml")["scaling"]) == 12
    row = load_workloads()["dense"]["d128-4k"]
    assert (row.kv_len, row.kv_heads, row.v_dim, row.dtype) == (4096, 16, 128, "bfloat16")
    assert row.flops("forward") == 4 * (4 * 16 * 4096 * 4096 * 128)
    assert row.flops("train") == 3.5 * row.flops("forward")
    assert row.bytes_moved("forward") == 4 * 2 * (4 * 4096 * 16 * 128)


def test_a_file_saved_on_windows_reads_the_same(config):
    expected = load_workloads(config)
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_workloads(config) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (f"{FIELDS}, casual = true", "group.row.casual: unknown field; did you mean causal?"),
        ("batch = 1, heads = 2, head_dim = 8", "group.row.q_len: Field required"),
        (f"{FIELDS}, window = true", "group.row.window: Input should be a valid integer"),
        (f"{FIELDS}, dtype = 'bf16'", "group.row.dtype: Input should be 'bfloat16'"),
        (f"{FIELDS}, kv_heads = 3", "group.row: kv_heads (3) must divide heads (2)"),
        (f"{FIELDS}, packed = true, v_dim = 4", "group.row: packed needs"),
        (f"{FIELDS}, lengths = [2, 9]", "group.row: lengths must be"),
        (f"{FIELDS}, documents = [2, 5]", "group.row: documents must add up to q_len (8), not 7"),
        (f"{FIELDS}, decode = true, kv_len = 4", "group.row: decode needs"),
        (f"{FIELDS}, interface = 'cache'", "group.row: the cache interface needs decode"),
        (f"{FIELDS}, page_size = 4", "group.row: page_size needs"),
        (f"{FIELDS}, causal = yes", "Invalid value (at line 2"),
    ],
)
def test_a_config_error_names_the_file_and_the_field(config, fields, message):
    config.write_text(f"[group]\nrow = {{ {fields} }}\n")
    with pytest.raises(ConfigError) as error:
        load_workloads(config)
    (line,) = str(error.value).splitlines()
    assert line.startswith(f"{config}: {message}")


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({"causal": True, "window": 2}, [0, 0, 1, 2], [1, 2, 3, 4]),
        ({"documents": (1, 3)}, [0, 1, 1, 1], [1, 4, 4, 4]),
        ({"lengths": (3, 4)}, [0, 0, 0, 0], [3, 3, 3, 0]),
        ({"decode": True, "kv_len": 9, "lengths": (6, 9)}, [0, 0, 0, 0], [3, 4, 5, 6]),
    ],
)
def test_key_bounds(fields, start, end):
    bounds = Workload(**SIZES | {"q_len": 4} | fields).key_bounds()
    np.testing.assert_array_equal(np.array(bounds)[:, 0], [start, end])


@pytest.mark.parametrize(
    ("fields", "peer_status"),
    [
        ({"packed": True, "bias": True, "lengths": (3, 12)}, "ok"),
        ({"kv_heads": 2, "causal": True, "documents": (5, 7), "interface": "ragged"}, "ok"),
        ({"window": 3, "softcap": 0.5, "v_dim": 4}, "refused"),
        ({"decode": True, "q_len": 2, "kv_len": 12, "lengths": (3, 12)} | PAGED, "ok"),
        ({"causal": True, "dense_mask": True, "dtype": "bfloat16"}, "ok"),
        ({"causal": True, "interface": "onnx"}, "ok"),
    ],
    ids=["packed", "documents", "softcap", "decode", "dense_mask", "onnx"],
)
def test_contenders_agree_with_the_reference(fields, peer_status, monkeypatch):
    if "bias" in fields:
        monkeypatch.setattr(check, "SCORES_AT_ONCE", 4 * 16)  # Four queries at a time.
    workload = Workload(**SIZES | fields)
    cases = [Case("group", "row", workload, workload.passes[-1], name) for name in (OURS, "xla")]
    results = {x.contender: x for x in run_cases(Settings(), cases) if isinstance(x, Result)}
    assert (results[OURS].status, results["xla"].status) == ("ok", peer_status), results


def test_pytorch_agrees_with_the_reference():
    pytest.importorskip("torch")
    workload = Workload(**SIZES | {"packed": True, "causal": True})
    *_, result = run_cases(Settings(), [Case("group", "row", workload, "train", TORCH)])
    assert result.status == "ok", result


def test_rows_share_a_peer_only_if_it_makes_the_same_call():
    rows = {"plain": {}, "flax": {"interface": "flax"}, "causal": {"causal": True}}
    cases = [
        Case("group", name, Workload(**SIZES | fields), pass_name, contender)
        for name, fields in rows.items()
        for pass_name in ("forward", "train")
        for contender in (OURS, "xla")
    ]
    shared = [group for group in equal_calls(cases) if len(group) > 1]
    assert shared == [[cases[1], cases[5]], [cases[3], cases[7]]]


def test_the_check_finds_one_wrong_token_and_ignores_padding():
    workload = Workload(**SIZES | {"q_len": 64, "lengths": (8, 64)})
    bench = harness.Harness(workload, ["train"])
    right = bench.compile(pass_function(workload, "train", "xla"))(bench.inputs)

    def mismatch(name, index, value):
        output, gradients = jax.tree.map(np.array, right)
        {"output": output, **gradients}[name][index] = value
        return bench.check((output, gradients), "train").mismatch

    assert mismatch("output", (3, 63, 3), 0).startswith("output is off")
    assert mismatch("key", (1, 0, 3, 0), np.nan).startswith("key gradient is off by nan")
    assert mismatch("key", (1, 63), np.nan) == ""


def test_a_run_writes_its_report_and_fails_if_we_mismatch(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(contenders.CONTENDERS, OURS, lambda _, arrays, *a, **k: arrays["value"])
    options = f"--rows r* --passes forward --peers xla fa3 --workers 0 --config {config}"
    assert main([*options.split(), "--output", str(tmp_path)]) == 1
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    statuses = {result["contender"]: result["status"] for result in results}
    assert statuses == {OURS: "mismatch", "xla": "ok", "fa3": "refused"}
    assert (tmp_path / "results.md").read_text(encoding="utf-8") in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_filter_that_matches_nothing_lists_the_choices(config, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--config", str(config), "--rows", "wor"])
    assert "--rows wor matches none of row, other" in capsys.readouterr().err


def test_only_checked_times_count_towards_a_speed_up():
    times = [
        ("a", OURS, "ok", 10), ("a", "xla", "ok", 40), ("a", "cudnn", "ok", 20),
        ("b", OURS, "ok", 10), ("b", "xla", "ok", 80), ("b", "cudnn", "mismatch", 1),
        ("c", OURS, "mismatch", 1), ("c", "xla", "ok", 80),
        ("a", TORCH, "ok", 15), ("b", TORCH, "ok", 90), ("c", TORCH, "ok", 1),
    ]  # fmt: skip
    results = [Result("g", row, "train", *rest, microseconds=time) for row, *rest, time in times]
    run = Run("command", "device", "gpu", {}, results)
    ratios = [(row.best_peer, row.speed_up) for row in run.rows()]
    assert ratios == [("cudnn", 2), ("xla", 8), ("xla", None)]

    def cells(line):
        return [
            cell.strip().replace("\N{MULTIPLICATION SIGN}", "") for cell in line.split("|")[1:-1]
        ]

    means = cells(markdown(run).splitlines()[-1])
    assert means[-3:] == [f"{ratio} (2 of 3 rows)" for ratio in ("4.00", "2.00", "1.50")]
    assert [cells(line) for line in compact_table(run).splitlines()[2:]] == [
        ["g", "a", "10.0", "20.0 cudnn", "2.00", "1.50"],
        ["g", "b", "10.0", "80.0 xla", "8.00", "9.00"],
        ["g", "c", "mismatch", "80.0 xla", "", ""],
    ]


def test_the_tile_search_keeps_to_the_budgets(tmp_path):
    space = tiles.load_space(CONFIGS / "tiles.toml")
    rule, *others = tiles.candidates(load_workloads()["dense"]["d128-4k"], "forward", space)
    shapes = {(tile["consumers"], tile["keys"]) for tile in others}
    assert rule == {} and shapes == {(2, 64), (2, 96), (2, 128), (3, 64)}
    (path := tmp_path / "space.toml").write_text("[forward]\nkey = [64]")
    with pytest.raises(ConfigError, match=r"forward\.key: the fields are consumers, keys"):
        tiles.load_space(path)
    path.write_text("")
    with pytest.raises(ConfigError, match="nothing to search"):
        tiles.load_space(path)


def troubled_runner(cases):
    yield Step("wait")
    for case in cases:
        yield Step("time", case)
        if case.contender == "crashes":
            os._exit(3)
        if case.contender == "hangs":
            time.sleep(600)
        yield Result.of(case, "ok")


def test_a_crash_or_a_hang_costs_one_case(monkeypatch):
    monkeypatch.setattr("benchmarks.workers._TIMING_SHARE_OF_TIMEOUT", 0.01)
    jobs = [
        [Case("group", "row", Workload(**SIZES), "forward", name) for name in names]
        for names in (("crashes", "works"), ("hangs",))
    ]
    events = run_in_workers(jobs, troubled_runner, Result.of, 2, 200, ["benchmarks.cases"])
    statuses = [(x.contender, x.status) for x in events if isinstance(x, Result)]
    assert statuses == [("crashes", "crashed"), ("hangs", "timed out"), ("works", "ok")]
