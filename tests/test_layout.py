"""Nested layouts, and the strides and BlockSpecs that locate Q, K and V, against NumPy."""

import math
import random

import jax
import numpy as np
import pytest

import rlx_jax
from rlx_jax.layout import Layout, block_slices, block_spec

SEEDS = range(20)

# Shape, strides, offsets by index, size, span.
TABLE = [
    ((4, 3), (1, 4), {5: 5, (1, 2): 9}, 12, 12),
    ((4, 3), (3, 1), {1: 3, 5: 4, (1, 2): 5}, 12, 12),
    (
        ((2, 2), 2),
        ((1, 4), 2),
        dict(enumerate([0, 1, 4, 5, 2, 3, 6, 7])) | {(3, 1): 7, ((0, 1), 1): 6},
        8,
        8,
    ),
    ((4, (2, 4)), (2, (1, 8)), {13: 11, (1, 3): 11, (1, (1, 1)): 11, (3, 7): 31}, 32, 32),
    (((2, 3), (4, 5)), ((60, 20), (5, 1)), {(1, 0): 60, (2, 0): 20, (3, 6): 91}, 120, 120),
    ((3, 4), (8, 1), {7: 10, (2, 3): 19}, 12, 20),
    ((3, 4), (0, 1), {7: 2, (2, 3): 3}, 12, 4),
]


@pytest.mark.parametrize(("shape", "strides", "offsets", "size", "span"), TABLE)
def test_known_layouts(shape, strides, offsets, size, span):
    layout = Layout(shape, strides)
    assert (layout.size, layout.span) == (size, span)
    for index, offset in offsets.items():
        assert (layout(*index) if isinstance(index, tuple) else layout(index)) == offset


def random_layout(seed):
    rng = random.Random(seed)

    def tree(depth):
        children = range(rng.randint(1, 3))
        return tuple(tree(depth - 1) if depth and rng.random() < 0.4 else 0 for _ in children)

    shape = jax.tree.map(lambda _: rng.randint(1, 3), tree(2))
    return Layout(shape, jax.tree.map(lambda _: rng.randint(0, 50), shape))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_to_index_agrees_with_numpy(seed):
    layout = random_layout(seed)
    index = np.arange(math.prod(layout.flat_shape))
    leaves = np.unravel_index(index, layout.flat_shape, order="F")
    expected = np.dot(layout.flat_strides, leaves)
    modes = [layout.mode(mode) for mode in range(layout.rank)]
    per_mode = np.unravel_index(index, [mode.size for mode in modes], order="F")

    np.testing.assert_array_equal(layout(index), expected)
    np.testing.assert_array_equal(layout(*per_mode), expected)
    np.testing.assert_array_equal(
        layout(*jax.tree.structure(layout.shape).unflatten(leaves)), expected
    )
    np.testing.assert_array_equal(sum(map(Layout.__call__, modes, per_mode)), expected)
    assert (layout.size, layout.span) == (len(index), expected.max() + 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_packed_orders(seed):
    layout = random_layout(seed)
    index = np.arange(layout.size)
    np.testing.assert_array_equal(Layout(layout.shape)(index), index)
    row_major = index.reshape(layout.flat_shape).ravel(order="F")
    np.testing.assert_array_equal(Layout.row_major(layout.shape)(index), row_major)


def test_traced_and_huge_indices():
    layout = Layout((4, (2, 4)), (2, (1, 8)))
    assert jax.jit(layout)(3, (1, 3)) == jax.jit(layout)(31) == 31
    assert Layout.row_major((2**40, 2**40))(2**40 - 1, 5) == 2**80 - 2**40 + 5


def test_offsets_never_wrap():
    assert Layout(16, 2**28)(np.int32([15])) == 15 * 2**28
    assert Layout((16, 16), (100, 1))(jax.numpy.int8(15), np.uint8(3)) == 1503
    with pytest.raises(OverflowError, match="do not fit int32"):
        jax.eval_shape(Layout(16, 2**28), 15)


@pytest.mark.parametrize("shape", [[4, 3], (4, 1.5), (4, None)])
def test_a_shape_is_tuples_of_integers(shape):
    with pytest.raises(TypeError, match="nested tuples of integers"):
        Layout(shape)


def test_sub_layouts():
    layout = Layout((4, (2, 5)), (2, (1, 8)))
    assert (layout.mode(1), layout.mode(1, 1)) == (Layout((2, 5), (1, 8)), Layout(5, 8))
    with pytest.raises(IndexError, match="no mode"):
        layout.mode(1, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Layout((4, 3), (1, (4, 8))), "nested like"),
        (lambda: Layout((4, -3)), "negative"),
        (lambda: Layout((4, 3))((1, 0), 2), "not nested like"),
        (lambda: Layout((4, 3))(1, 2, 0), "not nested like"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def stored_addresses(storage, rng):
    """Arrays that hold their own addresses, their options, and `[B,H,S,D]` views of them."""
    batch, queries, keys, kv_heads, dim, value_dim = (rng.randint(2, 6) for _ in range(6))
    heads = kv_heads * (1 if storage == "packed" else rng.randint(1, 3))

    def addresses(*shape):
        return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)

    if "packed" in storage:
        packed = addresses(batch, queries, heads + 2 * kv_heads, dim)
        views = np.split(packed.swapaxes(1, 2), [heads, heads + kv_heads], axis=1)
        shape, options = {
            "packed": ((3, heads, dim), {}),
            "packed flat": ((-1,), {"num_heads": heads, "num_kv_heads": kv_heads}),
            "packed grouped": ((-1, dim), {"num_kv_heads": kv_heads}),
        }[storage]
        return [packed.reshape(batch, queries, *shape)], options, views
    sizes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)]
    if storage == "BHSD":
        arrays = [addresses(batch, *size) for size in sizes]
        return arrays, {"layout": "BHSD"}, arrays
    arrays = [addresses(batch, s, h, d) for h, s, d in sizes]
    views = [array.swapaxes(1, 2) for array in arrays]
    if storage == "flat":
        return (
            [array.reshape(*array.shape[:2], -1) for array in arrays],
            {"num_heads": heads},
            views,
        )
    return arrays, {}, views


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "storage", ["BSHD", "BHSD", "flat", "packed", "packed flat", "packed grouped"]
)
def test_strides_and_blocks_locate_every_head(storage, seed):
    rng = random.Random(seed)
    arrays, options, views = stored_addresses(storage, rng)
    plan = rlx_jax.explain(*arrays, **options)
    for name, view in zip(("query", "key", "value"), views, strict=True):
        placement = getattr(plan.geometry, name)
        assert plan.strides[name] == tuple(stride // view.itemsize for stride in view.strides[:3])
        np.testing.assert_array_equal(
            placement.offset + placement.layout(*np.indices(view.shape)), view
        )

        stored, spec = (
            arrays[placement.array].reshape(placement.stored_shape),
            block_spec(placement, 2, 3),
        )
        for b, h, i, j in np.ndindex(
            *view.shape[:2], -(-view.shape[2] // 2), -(-view.shape[3] // 3)
        ):
            window = tuple(
                part if isinstance(part, int) else slice(part.start, part.start + part.size)
                for part in block_slices(spec, b, h, i, j)
            )
            assert np.array_equal(stored[window], view[b, h, 2 * i : 2 * i + 2, 3 * j : 3 * j + 3])


@pytest.mark.parametrize(
    ("heads", "length", "shape", "strides"),
    [
        (3, 6, (2, 1, 1, 6), (6, 0, 0, 1)),
        (3, 6, (3, 6, 1), (0, 6, 1, 0)),
        (16, 16384, (2, 16, 16384, 16384), (2**32, 2**28, 2**14, 1)),
    ],
)
def test_mask_strides(heads, length, shape, strides):
    x = jax.ShapeDtypeStruct((2, length, heads, 8), "float32")
    assert (
        rlx_jax.explain(x, x, x, mask=jax.ShapeDtypeStruct(shape, bool)).strides["mask"] == strides
    )
