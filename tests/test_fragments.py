"""Matrix fragments against the vendors' formulas, and the grids and pictures of layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mosaic

from rlx_jax.layout import Layout, fragment, instructions
from rlx_jax.layout.schedule import block_schedule


def formula(name, operand, lane, i, contiguous_k=False):
    """The row and the column, as AMD's and NVIDIA's manuals spell them."""
    c, h, w, g, t = lane % 16, lane // 16, lane // 32, lane % 32 // 4, lane % 4
    k = 8 * h + i if contiguous_k else 8 * (i // 4) + 4 * h + i % 4
    by_warp = (16 * w + g + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * t + i % 2)
    return {
        "rdna3": {"a": (c, i), "b": (i, c), "acc": (2 * i + h, c)},
        "rdna4": {"a": (c, k), "b": (k, c), "acc": (8 * h + i, c)},
        "mma": {
            "a": by_warp,
            "b": (2 * t + i % 2 + 8 * (i // 2), g),
            "acc": (g + 8 * (i // 2), 2 * t + i % 2),
        },
        "wgmma": {"a": by_warp, "acc": by_warp},
    }[name][operand]


# Instruction, operand, options; lanes, slots, registers, and the run along axis 0 and axis 1.
FRAGMENTS = [
    ("rdna3", "a", {}, (32, 16, 8, 1, 8)),
    ("rdna3", "b", {}, (32, 16, 8, 8, 1)),
    ("rdna3", "acc", {}, (32, 8, 8, 1, 1)),
    ("rdna3", "acc", {"dtype": jnp.bfloat16}, (32, 8, 8, 1, 1)),
    ("rdna4", "a", {}, (32, 8, 4, 1, 4)),
    ("rdna4", "b", {}, (32, 8, 4, 4, 1)),
    ("rdna4", "a", {"contiguous_k": True}, (32, 8, 4, 1, 8)),
    ("rdna4", "b", {"contiguous_k": True}, (32, 8, 4, 8, 1)),
    ("rdna4", "acc", {}, (32, 8, 8, 4, 1)),
    ("rdna4", "acc", {"dtype": "float16"}, (32, 8, 4, 8, 1)),
    ("mma", "a", {}, (32, 8, 4, 1, 2)),
    ("mma", "b", {}, (32, 4, 2, 2, 1)),
    ("mma", "acc", {}, (32, 4, 4, 1, 2)),
    ("wgmma", "a", {}, (128, 8, 4, 1, 2)),
    ("wgmma", "acc", {}, (128, 32, 32, 1, 2)),
    ("wgmma", "acc", {"n": 24}, (128, 12, 12, 1, 2)),
]


@pytest.mark.parametrize(("name", "operand", "options", "sizes"), FRAGMENTS)
def test_maps_and_their_inverses(name, operand, options, sizes):
    held = fragment(name, operand, **options)
    runs = (held.contiguous_run(0), held.contiguous_run(1))
    assert (held.lanes, held.slots, held.registers, *runs) == sizes
    assert held.contiguous_run() == max(runs)
    lane, slot = np.indices(sizes[:2])
    expected = formula(name, operand, lane, slot, options.get("contiguous_k"))
    np.testing.assert_array_equal(held.coordinate(lane, slot), expected)
    elements = np.indices(held.shape)
    np.testing.assert_array_equal(held.coordinate(*held.owner(*elements)), elements)


def test_traced_indices():
    held = fragment("wgmma", "acc")
    assert jax.jit(held.coordinate)(37, 6) == held.coordinate(37, 6) == (25, 10)
    assert jax.jit(held.owner)(25, 10) == held.owner(25, 10) == (37, 6)
    assert held.owner(np.uint8(25), np.uint8(10)) == (37, 6)


def amd_product(name, a, b, lane, slot):
    """One accumulator slot, from the registers alone, as the hardware wires them."""
    column, half = lane % 16, lane // 16
    if name == "rdna3":  # Each half of the wave reads its own copy.
        return a[2 * slot + half + 16 * half] @ b[lane]
    return sum(a[8 * half + slot + other] @ b[column + other] for other in (0, 16))


def nvidia_product(_, a, b, lane, slot):
    group, column = lane // 4, 2 * (lane % 4) + slot % 2
    of_row = np.array([0, 1, 4, 5]) + 2 * (slot // 2)
    return sum(a[4 * group + other, of_row] @ b[4 * column + other] for other in range(4))


@pytest.mark.parametrize(
    ("name", "options", "accumulator"),
    [
        ("rdna3", {}, "float32"),
        ("rdna3", {}, "float16"),
        ("rdna4", {}, "float32"),
        ("rdna4", {"contiguous_k": True}, "float32"),
        ("mma", {}, "float32"),
    ],
)
def test_a_product_lane_by_lane(name, options, accumulator):
    left, right = (fragment(name, operand, **options) for operand in "ab")
    total = fragment(name, "acc", dtype=accumulator)
    a, b = (np.random.default_rng(i).integers(-9, 9, x.shape) for i, x in enumerate((left, right)))
    registers = [np.asarray(jax.jit(x.pack)(tile)) for x, tile in ((left, a), (right, b))]
    product = nvidia_product if name == "mma" else amd_product
    sums = np.zeros((total.lanes, total.slots * total.spacing), int)
    for lane, slot in np.ndindex(total.lanes, total.slots):
        sums[lane, slot * total.spacing] = product(name, *registers, lane, slot)
    np.testing.assert_array_equal(jax.jit(total.unpack)(sums), a @ b)
    np.testing.assert_array_equal(jax.jit(total.pack)(a @ b), sums)
    assert sums.shape[1] == (16 if accumulator == "float16" else total.slots)


def test_a_wgmma_product_is_one_mma_for_each_warp_and_eight_columns():
    a, b = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((64, 16), (16, 24)))
    warps = np.asarray(fragment("wgmma", "a").pack(a)).reshape(4, 32, 8)
    strips = np.asarray(fragment("mma", "b").pack(np.stack(np.split(b, 3, axis=1))))
    sums = [
        nvidia_product("mma", warps[lane // 32], strips[slot // 4], lane % 32, slot % 4)
        for lane, slot in np.ndindex(128, 12)
    ]
    product = fragment("wgmma", "acc", n=24).unpack(np.reshape(sums, (128, 12)))
    np.testing.assert_array_equal(product, a @ b)


@pytest.mark.parametrize(("operand", "n"), [("a", None), ("acc", 8), ("acc", 64), ("acc", 256)])
def test_wgmma_is_the_layout_of_mosaic_gpu(operand, n):
    ours, theirs = fragment("wgmma", operand, n=n), mosaic.WGMMA_LAYOUT
    strides = theirs.tiling.tile_strides((ours.shape[1], 1))
    positions = np.tensordot(strides, np.indices(theirs.tiling.tile_shape(ours.shape)), 1)
    threads = (*theirs.warp_dims, *theirs.lane_dims)
    by_thread = np.moveaxis(positions, threads, range(len(threads))).reshape(128, -1)
    np.testing.assert_array_equal(ours.layout(*np.indices((128, ours.slots))), by_thread)


def test_architectures():
    names = {"gfx1100": ["rdna3"], "gfx1151": ["rdna3"], "gfx1201": ["rdna4"], "sm_80": ["mma"]}
    names |= {"sm_90": ["wgmma", "mma"], "sm_90a": ["wgmma", "mma"], "sm_120": ["mma"]}
    for architecture, expected in names.items():
        assert [found.name for found in instructions(architecture)] == expected
        assert fragment(architecture, "acc") == fragment(expected[0], "acc")
    wgmma, mma = instructions("sm_90")
    assert (64, 256, 16) in wgmma.shapes and mma.shapes == ((16, 8, 16),)
    assert ("bfloat16", "float32") in mma.dtypes and ("bfloat16", "bfloat16") not in mma.dtypes


X = jax.ShapeDtypeStruct((2, 16, 2, 8), jnp.float32)
BAD = {
    "known for 'gfx942'": lambda: fragment("gfx942", "a"),
    "known for 'sm_75'": lambda: instructions("sm_75"),
    "operand must be": lambda: fragment("mma", "c"),
    "shared memory": lambda: fragment("wgmma", "b"),
    "takes n in": lambda: fragment("wgmma", "acc", n=20),
    "got float32": lambda: fragment("rdna3", "a", dtype="float32"),
    "rdna4 only": lambda: fragment("rdna3", "a", contiguous_k=True),
    "lane must be from 0 to 31": lambda: fragment("mma", "a").coordinate(32, 0),
    "column must be from 0 to 7": lambda: fragment("mma", "b").owner(0, np.arange(9)),
    r"tile must be \(16, 8\)": lambda: fragment("mma", "b").pack(np.ones((8, 16))),
    "two positive ints": lambda: block_schedule(X, X, X, block=128),
    "head=2 must index": lambda: block_schedule(X, X, X, head=2),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((ValueError, IndexError), match=message):
        BAD[message]()


def cells(drawable, title_lines=1):
    return [line.split()[1:] for line in str(drawable).splitlines()[title_lines + 1 :]]


def test_a_layout_prints_its_offsets():
    assert cells(Layout(((2, 2), 2), ((1, 4), 2))) == [list(x) for x in ("02", "13", "46", "57")]
    assert cells(Layout(3, 2)) == cells(Layout((3,), (2,))) == [list("024")]
    assert cells(Layout.row_major((2, 2, 2))) == [list("0213"), list("4657")]
    assert "first 2 x 256 of 2 x 4294967296" in str(Layout((2, 2**32)))


def test_a_fragment_prints_lanes_and_slots():
    assert cells(fragment("mma", "acc"))[9][:4] == ["4:2", "4:3", "5:2", "5:3"]
    assert "lane + 16 holds a copy" in str(fragment("rdna3", "a"))


def test_a_schedule_prints_skipped_partial_and_full_blocks():
    def picture(**options):
        return " ".join(map("".join, cells(block_schedule(X, X, X, block=(4, 4), **options), 2)))

    assert picture(is_causal=True) == "/... #/.. ##/. ###/"
    lengths = {"query_seq_lengths": np.array([16, 8]), "key_value_seq_lengths": np.array([16, 10])}
    assert picture(**lengths, batch=1) == "##/. ##/. .... ...."
    assert picture(segment_ids=np.int32(np.arange(16) >= 6)) == "#/.. //// ./## ./##"
    by_head = np.arange(16) < np.array([16, 5])[:, None, None]
    assert picture(mask=by_head, batch=1, head=1) == "#/.. #/.. #/.. #/.."
    assert picture(mask=~np.isin(np.arange(16), [4, 5, 6, 7, 15])) == "#.#/ #.#/ #.#/ #.#/"


def test_a_picture_has_the_cells_of_the_grid():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    drawn = fragment("mma", "acc").draw(axes)
    labels = {text.get_position(): text.get_text() for text in drawn.texts}
    assert drawn is axes and len(labels) == 128 and labels[2, 9] == "5:2"
    assert axes.collections[0].get_array().shape == (16, 8, 3) and axes.yaxis_inverted()
