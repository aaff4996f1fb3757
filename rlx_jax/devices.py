"""What dispatch needs to know about the device that a call is compiled for."""

from __future__ import annotations

from dataclasses import dataclass

import jax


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
    "a100": Device("cuda", "NVIDIA A100", (8, 0), 108),
    "l4": Device("cuda", "NVIDIA L4", (8, 9), 58),
    "b200": Device("cuda", "NVIDIA B200", (10, 0), 148),
}


def _named(name: str) -> Device:
    for word in name.lower().split():
        if word in _KNOWN:
            return _KNOWN[word]
    if name.lower().startswith("tpu"):
        return Device("tpu", name)
    known = ", ".join(_KNOWN)
    raise ValueError(f"device={name!r} is unknown; pass a jax.Device, 'TPU v5e' or one of {known}")
