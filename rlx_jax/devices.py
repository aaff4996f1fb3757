"""What dispatch needs to know about the device that a call is compiled for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.interpreters import mlir


@dataclass(frozen=True)
class Device:
    platform: str  # "cpu", "cuda", "rocm" or "tpu"
    name: str
    compute_capability: tuple[int, int] | None = None  # CUDA only
    cores: int = 1  # Streaming multiprocessors on a GPU
    ahead_of_time: bool = False  # CUDA only: for an export, or in a process that has no GPU.

    @classmethod
    def describe(cls, device: Device | jax.Device | str | None) -> Device:
        """From a JAX device (default: the one JAX would use) or a name such as "H100"."""
        device = device or jax.config.jax_default_device or jax.devices()[0]
        if isinstance(device, Device):
            return device
        if isinstance(device, str):
            return _named(device)
        if device.platform != "gpu":
            return cls(device.platform, device.device_kind)
        if not device.compute_capability[0].isdigit():
            return cls("rocm", device.device_kind)
        major, minor = map(int, device.compute_capability.split("."))
        return cls("cuda", device.device_kind, (major, minor), device.core_count)


H100 = Device("cuda", "NVIDIA H100", (9, 0), 132)

# By compute capability: a word of each model's name, and its streaming multiprocessors.
_NVIDIA = {
    (7, 0): {"V100": 80},
    (7, 5): {"T4": 40},
    (8, 0): {"A100": 108, "A800": 108, "A30": 56},
    (8, 6): {"A10": 72, "A10G": 80, "A40": 84, "A6000": 84, "3090": 82},
    (8, 9): {"L4": 58, "L40": 142, "L40S": 142, "4090": 128},
    (9, 0): {"H100": 132, "H200": 132, "H800": 132, "GH200": 132},
    (10, 0): {"B200": 148, "GB200": 152},
    (10, 3): {"B300": 148, "GB300": 152},
    (12, 0): {"5090": 170},
}
_GENERATIONS = {"ampere": "a100", "ada": "l40s", "hopper": "h100", "blackwell": "b200"}
_KNOWN = {"cpu": Device("cpu", "cpu")} | {
    model.lower(): Device("cuda", f"NVIDIA {model}", capability, cores)
    for capability, models in _NVIDIA.items()
    for model, cores in models.items()
}


def _look_up(name: str) -> Device | None:
    words = re.split(r"[ -]", name.lower())
    return next((_KNOWN[word] for word in words if word in _KNOWN), None)


def _named(name: str) -> Device:
    lowered = name.lower()
    if device := _look_up(name):
        return device
    if generation := _GENERATIONS.keys() & lowered.split():
        return replace(_KNOWN[_GENERATIONS[min(generation)]], name=name)
    if lowered.startswith("tpu"):
        return Device("tpu", name)
    if re.match(r"amd|rocm|radeon|rdna|gfx\d|mi\d", lowered):
        return Device("rocm", name)
    if target := re.fullmatch(r"sm_?(\d+)(\d)[af]?", lowered):
        capability = int(target[1]), int(target[2])
        cores = max(_NVIDIA.get(capability, {}).values(), default=1)
        return Device("cuda", name, capability, cores)
    raise ValueError(
        f"device={name!r} is unknown; pass a jax.Device, a name like 'sm_86', 'gfx1100', 'MI300X' "
        f"or 'TPU v5e', or one of {', '.join([*_GENERATIONS, *_KNOWN])}"
    )


def compiled_for(context: mlir.LoweringRuleContext, platform: str | None) -> Device:
    """The device that a lowering rule for `platform` is writing code for."""
    platform = platform or (context.platforms or context.module_context.platforms)[0]
    if platform == "cpu":
        return _KNOWN["cpu"]
    device = _target(context, platform)
    exporting = context.module_context.lowering_parameters.for_export
    if platform == "cuda" and (exporting or jax.default_backend() != "gpu"):
        return replace(device, ahead_of_time=True)
    return device


def _target(context: mlir.LoweringRuleContext, platform: str) -> Device:
    # A topology that is only described has a client too, with the devices of the description.
    client = context.module_context.backend
    present = _on(platform, client.devices() if client else []) or _on(platform, jax.devices())
    if described := _mesh_device(context, platform):
        present = [device for device in present if device.name == described.name] or [described]
    if not present:
        return H100 if platform == "cuda" else Device(platform, platform)  # As Mosaic GPU assumes.
    if len({device.compute_capability for device in present}) > 1:
        # JAX lowers once for all devices of a client, so no kernel for one generation is safe.
        return Device(platform, "GPUs of mixed generations (name one with jax.set_mesh)")
    return min(present, key=lambda device: device.cores)


def _on(platform: str, devices: Iterable[jax.Device]) -> list[Device]:
    return [device for device in map(Device.describe, devices) if device.platform == platform]


def _mesh_device(context: mlir.LoweringRuleContext, platform: str) -> Device | None:
    """The device that the current mesh names, or else the mesh of an operand."""
    operands: Iterable[Any] = context.avals_in
    for mesh in (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in operands)):
        named = mesh.abstract_device
        if named and named.platform in (platform, "gpu" if platform in ("cuda", "rocm") else None):
            device = _look_up(named.device_kind)
            if device is None or device.platform != platform:  # "gpu" stands for AMD's too.
                device = Device(platform, named.device_kind)
            cores = named.num_cores or device.cores
            return replace(device, name=named.device_kind, cores=cores)
    return None
