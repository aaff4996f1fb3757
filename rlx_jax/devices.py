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

_KNOWN = {
    "cpu": Device("cpu", "cpu"),
    "h100": H100,
    "h200": Device("cuda", "NVIDIA H200", (9, 0), 132),
    "h800": Device("cuda", "NVIDIA H800", (9, 0), 132),
    "gh200": Device("cuda", "NVIDIA GH200", (9, 0), 132),
    "a100": Device("cuda", "NVIDIA A100", (8, 0), 108),
    "l4": Device("cuda", "NVIDIA L4", (8, 9), 58),
    "b200": Device("cuda", "NVIDIA B200", (10, 0), 148),
}


def _look_up(name: str) -> Device | None:
    return next((_KNOWN[word] for word in re.split(r"[ -]", name.lower()) if word in _KNOWN), None)


def _named(name: str) -> Device:
    if device := _look_up(name):
        return device
    if name.lower().startswith("tpu"):
        return Device("tpu", name)
    known = ", ".join(_KNOWN)
    raise ValueError(f"device={name!r} is unknown; pass a jax.Device, 'TPU v5e' or one of {known}")


def compiled_for(context: mlir.LoweringRuleContext, platform: str | None) -> Device:
    """The device that a lowering rule for `platform` is writing code for."""
    platform = platform or (context.platforms or context.module_context.platforms)[0]
    if platform == "cpu":
        return _KNOWN["cpu"]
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
            device = _look_up(named.device_kind) or Device(platform, named.device_kind)
            cores = named.num_cores or device.cores
            return replace(device, platform=platform, name=named.device_kind, cores=cores)
    return None
