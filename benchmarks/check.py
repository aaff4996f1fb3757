"""Compares outputs and gradients with dense float32 attention, on a sample that fits memory.

The sample is the last key head, with its query heads, in two batch rows. With a bias it spans
the whole batch, which the bias gradient sums over. Padded tokens are left out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import Outputs
from benchmarks.inputs import Inputs, Operands, unpack
from benchmarks.workloads import Pass, Workload

type Sample = dict[str, jax.Array]

# Several times the relative error of sound kernels (float32 runs as TF32 on a GPU).
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 5e-3}
# One wrong token among thousands barely moves an array's norm, so each token has a limit too.
TOKEN_TOLERANCE = 0.3
SCORES_AT_ONCE = 2**28


class Accuracy(NamedTuple):
    error: float  # the largest |actual - expected| / |expected| of the output and the gradients
    mismatch: str  # which arrays are wrong; empty if none is


def reference(workload: Workload, pass_name: Pass, inputs: Inputs) -> Sample:
    """The sample's output and, for a train pass, gradients. One head is in memory at a time."""
    arrays = _sample(workload, {**_by_name(inputs.operands), "output": inputs.cotangent})
    cotangent = arrays.pop("output")
    rows, group = cotangent.shape[:2]
    start, end = (
        bound[_sampled_rows(workload)]
        for bound in (inputs.indices.key_start, inputs.indices.key_end)
    )

    def one_head(index: jax.Array) -> Sample:
        row, head = jnp.divmod(index, group)
        operands = {name: x[row % x.shape[0], head % x.shape[1]] for name, x in arrays.items()}
        output, pull_back = jax.vjp(
            lambda operands: _dense(operands, start[row], end[row], workload.softcap), operands
        )
        gradients = pull_back(cotangent[row, head])[0] if pass_name == "train" else {}
        return {"output": output, **gradients}

    sample = {}
    for name, heads in jax.lax.map(one_head, jnp.arange(rows * group)).items():
        shared_axes = {"key": (1,), "value": (1,), "bias": (0,)}.get(name, ())
        sample[name] = heads.reshape(rows, group, *heads.shape[1:]).sum(shared_axes, keepdims=True)
    return sample


def measure_errors(workload: Workload, outputs: Outputs, expected: Sample) -> Sample:
    """For each array, its relative error and that of its worst token."""
    output, gradients = outputs
    actual = _sample(workload, {"output": output, **(_by_name(gradients) if gradients else {})})
    errors = {}
    for name, array in actual.items():
        error_squared = jnp.square(array - expected[name]).sum(-1)
        size_squared = jnp.square(expected[name]).sum(-1)
        whole = error_squared.sum() / size_squared.sum()
        worst_token = jnp.max(error_squared / jnp.maximum(size_squared, size_squared.mean()))
        errors[name] = jnp.sqrt(jnp.stack([whole, worst_token]))
    return errors


def judge(workload: Workload, errors: Sample) -> Accuracy:
    errors = jax.device_get(errors)
    mismatches = [
        f"{name}{'' if name == 'output' else ' gradient'} is off by {whole:.2g}"
        f" (worst token {worst_token:.2g})"
        for name, (whole, worst_token) in errors.items()
        if not (whole <= TOLERANCES[workload.dtype] and worst_token <= TOKEN_TOLERANCE)
    ]
    return Accuracy(float(np.max([whole for whole, _ in errors.values()])), "; ".join(mismatches))


def _dense(
    operands: Operands, start: jax.Array, end: jax.Array, softcap: float | None
) -> jax.Array:
    key, value = operands["key"], operands["value"]

    def one_query(row: tuple) -> jax.Array:
        query, bias, start, end = row
        scores = jnp.matmul(query, key.T, precision="highest") * len(query) ** -0.5
        if softcap:
            scores = softcap * jnp.tanh(scores / softcap)
        index = jnp.arange(len(key))
        is_visible = (start <= index) & (index < end)
        weights = jax.nn.softmax(jnp.where(is_visible, scores + bias, -1e30))
        return jnp.matmul(weights * is_visible, value, precision="highest")

    rows = (operands["query"], operands.get("bias", jnp.zeros(len(start))), start, end)
    block = SCORES_AT_ONCE >> (len(key) - 1).bit_length()
    if len(start) <= block:
        return jax.vmap(one_query)(rows)
    return jax.lax.map(jax.checkpoint(one_query), rows, batch_size=block)


def _by_name(operands: Operands) -> Operands:
    arrays = dict(zip(("query", "key", "value"), unpack(operands), strict=True))
    return {**arrays, "bias": operands["bias"]} if "bias" in operands else arrays


def _sampled_rows(workload: Workload) -> np.ndarray:
    if workload.bias:
        return np.arange(workload.batch)
    return np.unique([workload.batch // 3, workload.batch - 1])


def _sample(workload: Workload, arrays: Operands) -> Sample:
    """Cuts each array down to float32 [rows, heads, tokens, columns], with zeros as padding."""
    rows, group = _sampled_rows(workload), workload.heads // workload.kv_heads
    sample = {}
    for name, array in arrays.items():
        if name == "bias":
            sample[name] = array[:, -group:].astype("float32")
            continue
        is_key = name in ("key", "value")
        lengths = workload.key_lengths() if is_key else workload.query_lengths()
        heads = array[:, :, -1 if is_key else -group :][rows].swapaxes(1, 2)
        is_unpadded = jnp.arange(array.shape[1])[:, None] < lengths[rows, None, None, None]
        sample[name] = jnp.where(is_unpadded, heads, 0).astype("float32")
    return sample
