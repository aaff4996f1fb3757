"""Runs the TPU kernels on a CPU, and lowers them for a chip that is only named."""

import contextlib
import dataclasses
from unittest import mock

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from rlx_jax import devices
from rlx_jax.backends.tpu import tile_rule

CHIP = "TPU v5p"


@contextlib.contextmanager
def interpret_tpu(cores=2):
    """Interprets the kernels that are traced and run inside. Memory starts as NaN.

    The parallel axes are shuffled and shared between two cores, and a race fails the test.
    """
    settings = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", num_cores_or_threads=cores
    )
    # The interpreter starts a new detector for each launch.
    detectors, detector = [], interpret_pallas_call.RaceDetectionState

    def recorded(*arguments, **keywords):
        detectors.append(detector(*arguments, **keywords))
        return detectors[-1]

    with (
        mock.patch.object(devices, "compiled_for", return_value=devices.Device("tpu", CHIP)),
        mock.patch.object(interpret_pallas_call, "RaceDetectionState", recorded),
        pltpu.force_tpu_interpret_mode(settings),
    ):
        try:
            yield
            jax.effects_barrier()
        finally:
            # A failed kernel must not poison the next one.
            jax._src.dispatch.runtime_tokens.clear()
            pltpu.reset_tpu_interpret_mode_state()
    assert not any(each.races_found for each in detectors), "the two cores raced"


@contextlib.contextmanager
def small_tiles(span=256):
    """Gives short inputs several blocks, and several backward launches."""
    rule = tile_rule.backward_tiles

    def backward_tiles(*call):
        chosen = rule(*call)
        return dataclasses.replace(chosen, span=min(chosen.span, span))

    with mock.patch.multiple(tile_rule, LARGEST_BLOCK=128, backward_tiles=backward_tiles):
        yield


@contextlib.contextmanager
def interpret_tpu_in_small_tiles():
    with small_tiles(), interpret_tpu():
        yield


def lower_for(kind, function, *arguments):
    """`kind` is a chip as JAX names it."""
    device = jax.sharding.AbstractDevice(kind, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
