"""Chooses the implementation: a pure function of the call and the device."""

import functools
import os
import warnings
from typing import NamedTuple

from rlx_jax.backends import cudnn, hopper, rowwise, tpu
from rlx_jax.backends.contract import Backend
from rlx_jax.devices import H100, Device
from rlx_jax.problem import Operands, Problem

FORCE_ROW_VARIABLE = "RLX_FORCE_ATTENTION_ROW"

# In order of preference. The last refuses nothing.
BACKENDS: dict[str, Backend] = {
    "mosaic_gpu": hopper,
    "mosaic_tpu": tpu,
    "cudnn": cudnn,
    "xla": rowwise,
}

# A device that each specialised backend is written for.
_HOME_DEVICES = {"mosaic_gpu": H100, "mosaic_tpu": Device("tpu", "TPU v6e"), "cudnn": H100}


class Choice(NamedTuple):
    implementation: str
    passed_over: dict[str, str]  # Why, for each implementation that would have been preferred.


def requested(implementation: str | None) -> str | None:
    """The implementation that the argument, or else the environment, asks for."""
    names = [*BACKENDS, "reference"]
    if implementation is None:
        return "xla" if os.environ.get(FORCE_ROW_VARIABLE, "0") not in ("", "0") else None
    if implementation not in names:
        raise ValueError(f"implementation must be None or one of {names}, got {implementation!r}")
    return implementation


def choose(problem: Problem, operands: Operands, device: Device) -> Choice:
    """Raises if the problem names an implementation that cannot run it."""
    if (name := problem.implementation) is not None:
        if name in BACKENDS and (why := BACKENDS[name].refusal(problem, operands, device)):
            raise ValueError(
                f"implementation={name!r} cannot run this call: {why}; "
                "pass implementation=None to choose one that can"
            )
        why = f"{name!r} was asked for, by name or through {FORCE_ROW_VARIABLE}"
        return Choice(name, {other: why for other in BACKENDS if other != name})
    passed_over: dict[str, str] = {}
    for name, backend in BACKENDS.items():
        if (why := backend.refusal(problem, operands, device)) is None:
            return Choice(name, passed_over)
        passed_over[name] = why
    raise AssertionError(f"every implementation refused: {passed_over}")


def check_request(problem: Problem, operands: Operands) -> None:
    """Raises, before the device is known, if a named implementation could run on none."""
    if problem.implementation in _HOME_DEVICES:
        choose(problem, operands, _HOME_DEVICES[problem.implementation])


def backend(problem: Problem, operands: Operands, device: Device) -> Backend:
    """The backend to run. Warns if an accelerator falls to the row-wise path unasked."""
    name, passed_over = choose(problem, operands, device)
    if name == "xla" and problem.implementation is None and device.platform != "cpu":
        reasons = "; ".join(f"{other}: {why}" for other, why in passed_over.items())
        _warn_once(
            f"attention runs row-wise on {device.name}, which is slower than a kernel ({reasons}). "
            "Pass implementation='xla' to accept that without this warning"
        )
    return BACKENDS[name]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
