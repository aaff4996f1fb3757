"""tokamax's fastest spelling of a workload. Slow to import, so workers share the import."""

import logging
import sys
from unittest import mock

import jax

from benchmarks.inputs import Indices, Operands, unpack
from benchmarks.ours import common_options
from benchmarks.workloads import Workload

# tokamax imports this large profiler for its own benchmarks only.
sys.modules.setdefault("xprof.cli.tools", mock.Mock())
try:
    from tokamax._src.ops.attention import api, base
except Exception as error:  # Any other error would end the process that all workers start from.
    raise ImportError(f"tokamax does not load with JAX {jax.__version__}: {error}") from error

logging.getLogger("absl").setLevel(logging.ERROR)  # It warns at length of every untuned shape.


def attention(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    arguments = unpack(operands)
    options = {"bias": operands.get("bias"), "logits_soft_cap": workload.softcap}
    if workload.documents or workload.is_shifted:
        # Only the operation behind the public call takes a range of keys for each query.
        is_causal = workload.causal and not workload.decode
        key_end = None if is_causal else indices.key_end[:, None]
        mask = base.Mask(k_start=indices.key_start[:, None], k_end=key_end, is_causal=is_causal)
        name = "mosaic_tpu" if jax.default_backend() == "tpu" else "mosaic_gpu"
        return api.IMPLEMENTATIONS[name](*arguments, mask=mask, **options)
    # Query lengths would become a dense mask, and padded queries are not checked.
    options |= {**common_options(workload, indices), "query_seq_lengths": None}
    return api.dot_product_attention(*arguments, implementation="mosaic", **options)
