"""Block schedules against the dense mask: nothing visible is skipped, nothing hidden is let in."""

import random

import jax
import numpy as np
import pytest

from rlx_jax.attention import describe_separate
from rlx_jax.backends.hopper import tables
from rlx_jax.core.mask import Band
from rlx_jax.core.schedule import Blocks, band_blocks, mask_blocks, segment_blocks

pytestmark = pytest.mark.any_jax
SIZE = 23


def random_bands(count):
    rng = random.Random(0)

    def side():
        return rng.choice([None, rng.randint(-30, 30), rng.randint(-4, 4)])

    return [Band(rng.randint(0, SIZE), rng.randint(0, SIZE), side(), side()) for _ in range(count)]


def dense(band):
    row, column = np.indices((SIZE, SIZE))
    low, high = -99 if band.low is None else band.low, 99 if band.high is None else band.high
    return (
        (row < band.rows) & (column < band.columns) & (low <= column - row) & (column - row <= high)
    )


def summaries(rows, block_columns):
    """For each block of columns, whether some and whether all of its elements are visible."""
    blocks = np.split(rows, range(block_columns, rows.shape[1], block_columns), axis=1)
    return [block.any() for block in blocks], [block.size and block.all() for block in blocks]


def assert_covers(blocks, rows, block_columns, tight):
    some, every = summaries(rows, block_columns)
    start, full_start, full_stop, stop = map(int, blocks)
    assert 0 <= start <= full_start <= full_stop <= stop <= len(some)
    assert not any(some[:start] + some[stop:]), "a visible block is skipped"
    assert all(every[full_start:full_stop]), "a hidden element is left unmasked"
    assert not tight or start == stop or (some[start] and some[stop - 1]), (
        "a hidden block is visited"
    )


@pytest.mark.parametrize(
    ("block_rows", "block_columns"), [(2, 1), (4, 4), (6, 4), (3, 8), (32, 32)]
)
def test_band_schedule_is_exact(block_rows, block_columns):
    for band in random_bands(400):
        # Columns past the array count as hidden: a partial block needs masking.
        visible = np.pad(dense(band), ((0, 0), (0, -SIZE % block_columns)))[: band.rows]
        for block in range(-(-SIZE // block_rows)):
            rows = visible[block * block_rows :][:block_rows]
            blocks = band_blocks(band, block, block_rows, block_columns)
            never_visible = None not in band[2:] and band.low > band.high
            assert_covers(blocks, rows, block_columns, tight=not never_visible)
            assert blocks.full_stop - blocks.full_start == sum(summaries(rows, block_columns)[1])


def test_bounds_and_transposition():
    column = np.arange(SIZE)
    for band in random_bands(400):
        np.testing.assert_array_equal(dense(band.transposed()), dense(band).T)
        bounds = [band.bounds(row) for row in range(SIZE)]
        np.testing.assert_array_equal(
            [(a <= column) & (column < b) for a, b in bounds], dense(band)
        )


def test_traced_schedule_equals_the_static_one():
    bands = [band for band in random_bands(400) if None not in band]
    schedule = jax.vmap(lambda band: band_blocks(band, np.arange(4, dtype=np.int32), 6, 4))
    traced = jax.jit(schedule)(Band(*np.array(bands, np.int32).T))
    static = [[band_blocks(band, block, 6, 4) for block in range(4)] for band in bands]
    np.testing.assert_array_equal(np.stack(traced, -1), static)


def test_intersection_visits_what_both_visit():
    rng = random.Random(0)
    for _ in range(500):
        a, b = (Blocks(*sorted(rng.choices(range(8), k=4))) for _ in range(2))
        both = a.intersect(b)
        assert list(both) == sorted(both)
        for low, high in [(0, 3), (1, 2)]:
            first, second, common = (set(range(x[low], x[high])) for x in (a, b, both))
            assert common == first & second


def assert_all_cover(schedules, visible, block_rows, block_columns, tight):
    """`visible` is `[count, rows, columns]`; schedules broadcast to `[count, row_blocks]`."""
    shape = (len(visible), -(-visible.shape[1] // block_rows))
    schedules = np.broadcast_to(np.stack(schedules, -1), (*shape, 4))
    for index, block in np.ndindex(shape):
        rows = visible[index, block * block_rows :][:block_rows]
        assert_covers(schedules[index, block], rows, block_columns, tight)


@pytest.mark.parametrize("ascending", [True, False])
def test_segment_schedule(ascending):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(4, size=(60, SIZE), dtype=np.int32))
    ids = ids if ascending else np.int32([5, -2, 9, 5])[ids]
    schedules = jax.jit(segment_blocks, static_argnums=(2, 3))(ids, ids, 3, 4)
    assert_all_cover(schedules, ids[:, :, None] == ids[:, None], 3, 4, tight=ascending)
    assert (schedules.full_start < schedules.full_stop).any()


def test_padding_with_the_id_0_hides_no_skipped_block():
    ids = np.repeat(np.int32([[1, 2, 3, 4, 0]]), [9, 7, 10, 7, 3], axis=1)
    schedules = segment_blocks(ids, ids, 4, 6)
    assert_all_cover(schedules, ids[:, :, None] == ids[:, None], 4, 6, tight=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stored", [(SIZE, 19), (1, 19), (SIZE, 1)], ids=str)
def test_hopper_visits_only_the_blocks_that_a_mask_leaves(stored, transposed):
    mask = np.random.default_rng(0).random(stored) < 0.9
    mask[4:16, 0 if stored[1] == 1 else 4 : 12] = mask[:1, 4:12] = False
    query, key = (np.zeros((1, length, 1, 8), np.float32) for length in (SIZE, 19))
    call = describe_separate(query, key, key, None, mask, {})
    built = tables.build(call.problem, call.operands, 3, 4, transposed).mask
    visible = np.broadcast_to(mask, (SIZE, 19))
    visible = visible.T if transposed else visible
    for block, first in enumerate(range(0, len(visible), 3)):
        some, every = map(np.array, summaries(visible[first : first + 3], 4))
        entry = (0, 0, min(block, built.blocks.shape[2] - 1))
        start, full_start, full_stop, stop = built.blocks[entry]
        columns = np.arange(len(some)) if built.columns is None else built.columns[entry]
        assert list(columns[start:stop]) == list(some.nonzero()[0])
        assert every[columns[full_start:full_stop]].all()


@pytest.mark.parametrize("stored", [(SIZE, 19), (1, 19), (SIZE, 1)], ids=str)
def test_mask_schedule(stored):
    holes = np.random.default_rng(0).random((100, SIZE, SIZE)) < 0.01
    mask = (np.stack(list(map(dense, random_bands(100)))) & ~holes)[:, : stored[0], : stored[1]]
    visible = np.broadcast_to(mask, (100, SIZE, 19))
    schedules = jax.jit(lambda x: mask_blocks(x, visible.shape[2], 3, 4))(mask[:, None])
    assert_all_cover([x[:, 0] for x in schedules], visible, 3, 4, tight=True)
    assert (schedules.full_start < schedules.full_stop).any()
