"""The few operations that Pallas lacks, written in Mosaic GPU's own Python API."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, nvvm, scf, vector

type Ref = Any  # Pallas has no one public type for references and their views.

WARPGROUP_ROWS = 64
STRIP = 8  # Columns after which the threads' shares of a tile repeat.
TILE = plgpu.Layout.WGMMA
ROWS = TILE.reduce(1)  # One value for each row of a tile.
COLUMNS = TILE.reduce(0)
SCALAR = plgpu.Layout.WG_SPLAT(())
# From JAX 0.12 on, a kernel's inputs must be declared as only read.
READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def row_indices() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS,), 0, layout=ROWS)


def strips(values: Array) -> list[Array]:
    return [values[:, first : first + STRIP] for first in range(0, values.shape[1], STRIP)]


def fold(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Combines the strips of a block, in more independent chains than a row reduction has."""
    return reduce(combine, strips(values))


def gather(ref: Ref, *indices: Array, layout: Any) -> Array:
    """`ref[indices]` from global memory, at any stride. Indices must be in bounds."""
    result = plgpu.ShapeDtypeStruct(indices[0].shape, ref.dtype, layout)
    is_signed = jnp.issubdtype(ref.dtype, jnp.signedinteger)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**READ_ONLY), *[layout] * len(indices)), return_type=result
    )
    def load(_: Any, source: Any, *coordinates: Any) -> Any:
        elements = zip(*map(_elements, coordinates), strict=True)
        return coordinates[0].foreach(
            lambda *_: memref.load(source, [_index(i) for i in next(elements)]),
            create_array=True,
            is_signed=is_signed if jnp.issubdtype(ref.dtype, jnp.integer) else None,
        )

    return load(ref, *indices)


def scatter(ref: Ref, indices: Array, values: Array) -> None:
    """`ref[indices] = values` for one value a row, skipping indices past the end."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ROWS, ROWS))
    def store(_: Any, target: Any, indices: Any, values: Any) -> None:
        inside = _elements(indices < ref.shape[0])
        for index, value, wanted in zip(_elements(indices), _elements(values), inside, strict=True):
            with mgpu.when(wanted):
                memref.store(value, target, [_index(index)])

    store(ref, indices, values)


def claim(counter: Ref, mailbox: Ref) -> Array:
    """Atomically increments `counter[0]`, and returns its old value to the whole warpgroup."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: Any, counter: Any, mailbox: Any) -> None:
        first, one = [mgpu.c(0, ir.IndexType.get())], mgpu.c(1, ir.IntegerType.get_signless(32))
        mgpu.warpgroup_barrier()  # Everyone has read the previous value.
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            old = memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counter, first)
            memref.store(old, mailbox, first)
        mgpu.warpgroup_barrier()

    increment(counter, mailbox)
    return mailbox[0]


def read_transposed(block: Ref) -> Array:
    """`[64, rows]` from a swizzled `[pieces, rows, width]` block of 64 features."""
    _, rows, width = block.shape
    shape, chunk = (WARPGROUP_ROWS, rows), 16 // block.dtype.itemsize
    swizzled = plgpu.RefType((plgpu.SwizzleTransform(128),), **READ_ONLY)

    @plgpu.inline_mgpu(
        arg_types=(swizzled, TILE, TILE),
        return_type=plgpu.ShapeDtypeStruct(shape, block.dtype, TILE),
    )
    def load_transposed(_: Any, memory: Any, feature: Any, row: Any) -> Any:
        # A thread's rows repeat from strip to strip, and so does their swizzle.
        places = [feature // width, row, (feature % width) ^ (row * chunk)]
        places = list(zip(*([_index(x) for x in _elements(part)] for part in places), strict=True))
        elements = (
            memref.load(memory, [piece, arith.addi(row, mgpu.c(first, row.type)), column])
            for first in range(0, rows, STRIP)
            for piece, row, column in places
        )
        like = mgpu.FragmentedArray.splat(mgpu.c(0, ir.F32Type.get()), shape, mgpu.WGMMA_LAYOUT)
        return like.foreach(lambda *_: next(elements), create_array=True)

    strip = (WARPGROUP_ROWS, STRIP)
    indices = (plgpu.broadcasted_iota(jnp.uint32, strip, axis, layout=TILE) for axis in (0, 1))
    return load_transposed(block, *indices)


def clear_rows(block: Ref, first_row: Array) -> None:
    """Zeroes the rows of a swizzled `[pieces, rows, width]` block from `first_row` on."""
    pieces, rows, width = block.shape
    swizzle = plgpu.SwizzleTransform(width * block.dtype.itemsize)
    per_store = 16 // block.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), SCALAR))
    def clear(_: Any, memory: Any, first_row: Any) -> None:
        # A swizzle moves elements only within their row.
        def constant(value: int) -> Any:
            return mgpu.c(value, ir.IndexType.get())

        thread = arith.remui(_index(mgpu.thread_idx()), constant(128))
        row = arith.divui(thread, constant(width // per_store))
        column = arith.remui(arith.muli(thread, constant(per_store)), constant(width))
        element = memory.type.element_type
        zeros = vector.broadcast(ir.VectorType.get((per_store,), element), mgpu.c(0, element))
        start = arith.addi(_index(first_row.registers.item()), row)
        for row in scf.for_(start, constant(rows), constant(128 * per_store // width)):
            for piece in range(pieces):
                vector.store(zeros, memory, [constant(piece), row, column], alignment=16)
            scf.yield_([])

    clear(block, first_row)


def await_count(counter: Ref, count: Array) -> None:
    """Spins until another block has raised a scalar in global memory to `count`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def spin(_: Any, counter: Any, count: Any) -> None:
        mgpu.utils.inline_ptx(
            "{ .reg .b32 seen; .reg .pred early; again: ld.acquire.gpu.b32 seen, [$0]; "
            "setp.lt.s32 early, seen, $1; @early bra again; }",
            mgpu.utils.memref_ptr(counter),
            count.registers.item(),
            has_side_effects=True,
        )

    spin(counter, count)


def publish_count(counter: Ref, count: Array) -> None:
    """Sets a scalar for `await_count`, once this warpgroup's copies to global memory have landed."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def publish(_: Any, counter: Any, count: Any) -> None:
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            operands = (mgpu.utils.memref_ptr(counter), count.registers.item())
            mgpu.utils.inline_ptx("st.release.gpu.b32 [$0], $1;", *operands, has_side_effects=True)

    plgpu.wait_smem_to_gmem(0)
    publish(counter, count)


def any_in_warp(flags: Array) -> Array:
    """Whether a flag is set in this warp's rows. The warps of a warpgroup may disagree."""
    result = plgpu.ShapeDtypeStruct((), jnp.bool, SCALAR)

    @plgpu.inline_mgpu(arg_types=(ROWS,), return_type=result)
    def vote(_: Any, flags: Any) -> Any:
        everyone = mgpu.c(0xFFFFFFFF, ir.IntegerType.get_signless(32))
        found = nvvm.vote_sync(everyone, reduce(arith.ori, _elements(flags)), "any")
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(flags)


def fence_writes() -> None:
    """`plgpu.commit_smem` without its barrier, for when every thread signals for itself."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)

    fence()


def _elements(array: Any) -> list[Any]:
    """The scalars that one thread holds."""
    elements: list[Any] = []
    array.foreach(lambda element, _: elements.append(element))
    return elements


def _index(value: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), value)
