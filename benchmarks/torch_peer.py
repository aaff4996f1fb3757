"""PyTorch's spellings of a workload, on JAX's arrays and under JAX's profiler.

That profiler sees every kernel of the process, so one clock times all contenders.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np
import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

from benchmarks.contenders import Outputs
from benchmarks.harness import Unjitted
from benchmarks.inputs import Inputs
from benchmarks.workloads import Pass, Workload

type Tensors = dict[str, torch.Tensor]
type Attention = Callable[[Tensors], torch.Tensor]

_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
_FUSED = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
torch.set_float32_matmul_precision("high")  # TF32, as XLA has it.
torch._inductor.config.compile_threads = 1  # The other workers have the other cores.


@dataclasses.dataclass
class Pending:
    """The outputs of a call that may still be running."""

    output: torch.Tensor
    gradients: Tensors

    def block_until_ready(self) -> None:
        torch.get_device_module(_DEVICE).synchronize()

    def to_jax(self) -> Outputs:
        outputs = jax.tree.map(lambda x: x.detach().contiguous(), (self.output, self.gradients))
        self.block_until_ready()
        return jax.tree.map(jax.dlpack.from_dlpack, outputs)


def spellings(workload: Workload, pass_name: Pass, scores_fit: bool) -> dict[str, Unjitted]:
    """Compiled FlexAttention, or each backend of `scaled_dot_product_attention` that runs."""
    masks = (workload.window, workload.lengths, workload.documents, workload.is_shifted)
    if any(masks) or workload.softcap or (workload.bias and workload.causal):
        return {"flex": _warm_up(workload, pass_name, _flex(workload))}

    found = {}
    for name, backend in _FUSED.items():
        # A backend that refuses the call warns of its reasons, and raises.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            found[name] = _warm_up(workload, pass_name, _sdpa(workload, backend))
    # The unfused one computes in float32, so it stands no chance against 16-bit kernels.
    if scores_fit and (workload.dtype == "float32" or not found):
        found["math"] = _warm_up(workload, pass_name, _sdpa(workload, SDPBackend.MATH))
    if not found:
        raise NotImplementedError("no fused backend takes the call; see --score-limit")
    return found


def _warm_up(workload: Workload, pass_name: Pass, attend: Attention) -> Unjitted:
    """Compiles by a call on zeros, and then gives their memory back to the other workers."""

    def run(operands: Tensors, cotangent: torch.Tensor) -> Pending:
        if pass_name == "forward":
            return Pending(attend(operands), {})
        leaves = [x.requires_grad_() for x in operands.values()]
        output = attend(operands)
        gradients = torch.autograd.grad(output, leaves, cotangent)
        return Pending(output, dict(zip(operands, gradients, strict=True)))

    def call(inputs: Inputs) -> Pending:
        return run(*jax.tree.map(_share, (inputs.operands, inputs.cotangent)))

    zeros = functools.partial(torch.zeros, dtype=getattr(torch, workload.dtype), device=_DEVICE)
    shapes = sorted(workload.operand_shapes().items())
    run({name: zeros(shape) for name, shape in shapes}, zeros(workload.output_shape))
    torch.cuda.empty_cache()
    return Unjitted(call)


def _share(array: jax.Array) -> torch.Tensor:
    """No copy. Axes of size 1 get the strides of a fresh tensor, or `torch.compile` starts over."""
    return torch.from_dlpack(array).flatten().view(array.shape).detach()


def _heads_first(operands: Tensors) -> list[torch.Tensor]:
    if "qkv" in operands:
        return [x.transpose(1, 2) for x in operands["qkv"].unbind(2)]
    return [operands[name].transpose(1, 2) for name in ("query", "key", "value")]


def _sdpa(workload: Workload, backend: SDPBackend) -> Attention:
    def attend(operands: Tensors) -> torch.Tensor:
        query, key, value = _heads_first(operands)
        with sdpa_kernel(backend):
            output = torch.nn.functional.scaled_dot_product_attention(
                query,
                key,
                value,
                operands.get("bias"),
                is_causal=workload.causal and not workload.decode,
                enable_gqa=workload.kv_heads != workload.heads,
            )
        return output.transpose(1, 2).contiguous()

    return attend


def _flex(workload: Workload) -> Attention:
    """The block mask is built once, outside the timed call."""
    block_mask, cap = _block_mask(workload), workload.softcap
    is_grouped = workload.kv_heads != workload.heads

    def attend(operands: Tensors) -> torch.Tensor:
        bias = operands.get("bias")

        def change(score: torch.Tensor, _: torch.Tensor, *index: torch.Tensor) -> torch.Tensor:
            score = cap * torch.tanh(score / cap) if cap else score
            return score if bias is None else score + bias[0, *index]

        query, key, value = _heads_first(operands)
        output = flex_attention(query, key, value, change, block_mask, enable_gqa=is_grouped)
        return output.transpose(1, 2).contiguous()

    # Dynamo allows a function's code only a few compilations, and all workloads share this one.
    torch._dynamo.config.recompile_limit += 1
    return torch.compile(attend, fullgraph=True, dynamic=False)


def _block_mask(workload: Workload) -> BlockMask | None:
    """From arithmetic on the indices where that will do, since a table costs loads."""

    def table(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array.copy(), dtype=torch.int32, device=_DEVICE)

    query_lengths, key_lengths = table(workload.query_lengths()), table(workload.key_lengths())
    window, q_len, is_decode = workload.window, workload.q_len, workload.decode

    def position(row: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        return query + key_lengths[row] - q_len if is_decode else query

    rules = []
    if workload.causal or workload.decode or window:
        rules.append(lambda row, _, query, key: key <= position(row, query))
    if window:
        rules.append(lambda row, _, query, key: key > position(row, query) - window)
    if workload.lengths and not is_decode:
        rules.append(lambda row, _, query, key: key < key_lengths[row])
        rules.append(lambda row, _, query, key: query < query_lengths[row])
    if workload.documents:
        ids = table(workload.segment_ids())
        rules.append(lambda row, _, query, key: ids[query] == ids[key])
    if not rules:
        return None
    rows = workload.batch if workload.lengths else None
    return create_block_mask(and_masks(*rules), rows, None, q_len, workload.kv_len, _DEVICE)
