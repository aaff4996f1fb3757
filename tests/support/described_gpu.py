"""Compiles for an H100 that XLA knows only by description, so no GPU or driver is needed."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import tempfile
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""


@dataclasses.dataclass(frozen=True)
class Compilation:
    """`report` is what ptxas says of the Mosaic GPU kernels; `hlo` is the optimised program."""

    report: str
    hlo: str
    temporary_bytes: int
    shared_bytes: list  # That each kernel is launched with.

    @property
    def spilled_bytes(self):
        """Bytes of registers stored to memory, for each run of ptxas on a kernel."""
        return [int(count) for count in re.findall(r"(\d+) bytes spill stores", self.report)]

    @property
    def serialised_wgmma(self):
        """The warnings that `wgmma` instructions were made to run one at a time."""
        return [line for line in self.report.splitlines() if re.search("wgmma.*serialized", line)]


@functools.cache
def described_h100s(count):
    """The GPUs of one machine. Skips the test where JAX's CUDA plugin is not installed."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("compiling for a described GPU needs jax-cuda13-plugin")
    jax.devices()  # loads the plugin
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=_H100, topology=shape
    ).devices


def described_h100():
    return described_h100s(1)[0]


def compile_for_h100(function, *args, options=None):
    """Compiles `function` for `args`, pytrees of arrays or `ShapeDtypeStruct`s."""
    jax.config.update("jax_disable_most_optimizations", False)  # Until the test ends.
    sharding = jax.NamedSharding(jax.sharding.Mesh([described_h100()], ("device",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    # A cached compilation leaves no report, so use a new function and salt the kernels' hashes.
    salt = os.urandom(8)
    with (
        mock.patch.object(mosaic, "hashlib") as salted,
        mock.patch.object(mosaic, "_launch", wraps=mosaic._launch) as launch,
    ):
        salted.sha256 = lambda kernel: hashlib.sha256(kernel + salt)
        lowered = jax.jit(lambda *args: function(*args)).lower(*args)
    with tempfile.TemporaryFile("w+") as log:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"), _output_to(log):
            compiled = lowered.compile(options)
        log.seek(0)
        report = log.read()
    buffers = (
        inspect.signature(mosaic._launch).bind(*x.args, **x.kwargs) for x in launch.call_args_list
    )
    sizes = [mosaic._smem_tree_size(x.arguments["smem_buffers"]) for x in buffers]
    return Compilation(
        report, compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, sizes
    )


@contextlib.contextmanager
def _output_to(file):
    """Redirects the descriptors themselves, since the report is printed from C++."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
