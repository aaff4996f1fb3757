"""Attention over a sequence that is split among devices: keys travel round a ring."""

from collections.abc import Hashable
from typing import Any, Unpack

from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax import arguments
from rlx_jax.attention import describe_separate, run_compiled
from rlx_jax.options import Options
from rlx_jax.ring.members import Piece, Ring
from rlx_jax.ring.rounds import around
from rlx_jax.transforms.shards import varying_alike


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    **options: Unpack[Options],
) -> Any:
    """`dot_product_attention` over a sequence that a mesh axis splits. Call it in `shard_map`.

    Each device passes its own run of positions, in their natural order, and gets their output.
    A device's memory does not grow with the size of the ring, in either pass.

    Args:
        query: This device's `[B,Sq/n,H,D]`, or any storage that `dot_product_attention` takes.
        key: This device's `[B,Sk/n,Hkv,D]`.
        value: This device's `[B,Sk/n,Hkv,Dv]`.
        axis_name: The mesh axis, of size `n`, along which the sequence is split.
        **options: As in `dot_product_attention`. `segment_ids` are split like the sequence;
            lengths, windows and `query_offset` count positions of the whole sequence.

    Returns:
        This device's output, or `(output, residual)` with `return_residual`.
    """
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not a mapped axis here; call ring_attention inside "
            "jax.shard_map over a mesh with that axis"
        ) from None
    return run_compiled(_attend, (query, key, value), (axis_name,), options)


def _attend(query: Array, key: Array, value: Array, axis_name: Hashable, options: Options) -> Any:
    call = describe_separate(query, key, value, None, None, options)
    if lax.axis_size(axis_name) == 1 or call.problem.geometry.is_empty:
        return call.run()
    ring = Ring.of(call.problem, call.operands, axis_name)
    # Narrowed ids compare only with those narrowed beside them, so they travel as they came.
    ids = arguments.segments(options, call.problem.geometry) or (None, None)
    operands, ids, _ = varying_alike((call.operands, ids, lax.axis_index(axis_name)))
    sequence = call.problem.geometry.layout.index("S")

    def pieces(arrays: tuple[Array, ...], segments: Array | None) -> list[Piece]:
        dealt = zip(*(ring.deal(array, sequence) for array in arrays), strict=True)
        dealt_ids = [None] * ring.pieces if segments is None else ring.deal(segments, 1)
        return list(map(Piece, dealt, dealt_ids))

    results = around(
        ring,
        operands._replace(qkv=(), query_segments=None, key_segments=None),
        pieces(operands.qkv[:1], ids[0]),
        pieces(operands.qkv[1:], ids[1]),
    )
    outputs, residuals, *_ = map(list, zip(*results, strict=True))
    output = ring.collect(outputs, sequence).reshape(call.storage.output_shape)
    if not call.problem.return_residual:
        return output
    return output, ring.collect(residuals, 1).reshape(call.storage.residual_shape)
