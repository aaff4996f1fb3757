"""Register layouts, and the few operations that Pallas lacks, in Mosaic GPU's own Python API."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, nvvm, vector

type Ref = Any  # Pallas has no one public type for references and their views.

WARPGROUP_ROWS = 64
STRIP = 8  # Columns after which the threads' shares of a tile repeat.
TILE = plgpu.Layout.WGMMA
ROWS = TILE.reduce(1)  # One value for each row of a tile.
COLUMNS = TILE.reduce(0)
RUNS = plgpu.Layout.WGMMA_UPCAST_4X  # The rows of a tile, with 8 neighbouring columns to a thread.
SCALAR = plgpu.Layout.WG_SPLAT(())
# From JAX 0.12 on, a kernel's inputs must be declared as only read.
READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def strips(values: Array) -> list[Array]:
    return [values[:, first : first + STRIP] for first in range(0, values.shape[1], STRIP)]


def fold(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Combines the strips of a block, in more independent chains than a row reduction has."""
    return reduce(combine, strips(values))


def widen(values: Array, layout: Any = TILE) -> Array:
    """A tile as float32. For bfloat16 that is one instruction an element; `astype` takes more."""
    if values.dtype != jnp.bfloat16:
        return values.astype(jnp.float32)
    result = plgpu.ShapeDtypeStruct(values.shape, jnp.float32, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def unpack(_: Any, values: Any) -> Any:
        i32, words = int32_type(), []
        count = values.layout.vector_length // 2
        runs = (vector.bitcast(ir.VectorType.get((count,), i32), x) for x in values.registers.flat)
        for pair in (vector.extract(run, [], [i]) for run in runs for i in range(count)):
            words += [arith.shli(pair, mgpu.c(16, i32)), arith.andi(pair, mgpu.c(-(2**16), i32))]
        floats = [arith.bitcast(ir.F32Type.get(), word) for word in words]
        return fragment(floats, values.shape, values.layout)

    return unpack(values)


def claim(counter: Ref, mailbox: Ref) -> Array:
    """Atomically increments `counter[0]`, and returns its old value to the whole warpgroup."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: Any, counter: Any, mailbox: Any) -> None:
        first, one = [mgpu.c(0, ir.IndexType.get())], mgpu.c(1, int32_type())
        mgpu.warpgroup_barrier()  # Everyone has read the previous value.
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            old = memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counter, first)
            memref.store(old, mailbox, first)
        mgpu.warpgroup_barrier()

    increment(counter, mailbox)
    return mailbox[0]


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
    """Sets a scalar for `await_count`, once this warpgroup's copies out have landed."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def publish(_: Any, counter: Any, count: Any) -> None:
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            operands = (mgpu.utils.memref_ptr(counter), count.registers.item())
            mgpu.utils.inline_ptx("st.release.gpu.b32 [$0], $1;", *operands, has_side_effects=True)

    plgpu.wait_smem_to_gmem(0)
    publish(counter, count)


def any_in_warp(flags: Array, layout: Any) -> Array:
    """Whether a flag is set in this warp's rows. The warps of a warpgroup may disagree."""
    result = plgpu.ShapeDtypeStruct((), jnp.bool, SCALAR)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def vote(_: Any, flags: Any) -> Any:
        return _vote(scalars(flags))

    return vote(flags)


def any_nonzero(values: Ref) -> Array:
    """Whether any of some float32 values in shared memory is not 0. Each warp looks at all."""
    result = plgpu.ShapeDtypeStruct((), jnp.bool, SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def search(_: Any, memory: Any) -> Any:
        f32, i32, share = ir.F32Type.get(), int32_type(), values.shape[0] // 32
        lane = arith.remui(mgpu.thread_idx(), mgpu.c(32, i32))
        first = arith.index_castui(ir.IndexType.get(), arith.muli(lane, mgpu.c(share, i32)))
        mine = vector.load(ir.VectorType.get((share,), f32), memory, [first], alignment=4 * share)
        elements = (vector.extract(mine, [], [index]) for index in range(share))
        return _vote([arith.cmpf(arith.CmpFPredicate.UNE, x, mgpu.c(0, f32)) for x in elements])

    return search(values)


def fence_writes() -> None:
    """`plgpu.commit_smem` without its barrier, for when every thread signals for itself."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)

    fence()


def int32_type() -> Any:
    return ir.IntegerType.get_signless(32)


def scalars(array: Any) -> list[Any]:
    """In inline code: the elements that one thread holds, in order."""
    within = range(array.layout.vector_length)
    return [vector.extract(register, [], [i]) for register in array.registers.flat for i in within]


def fragment(elements: list[Any], shape: Any, layout: Any, signed: bool | None = None) -> Any:
    """The inverse of `scalars`."""
    registers, size = np.empty(layout.registers_shape(shape), dtype=object), layout.vector_length
    kind = ir.VectorType.get((size,), elements[0].type)
    for index in range(registers.size):
        registers.flat[index] = vector.from_elements(kind, elements[index * size :][:size])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _vote(flags: list[Any]) -> Any:
    everyone = mgpu.c(0xFFFFFFFF, int32_type())
    found = nvvm.vote_sync(everyone, reduce(arith.ori, flags), "any")
    return mgpu.FragmentedArray.splat(found, (), is_signed=False)
