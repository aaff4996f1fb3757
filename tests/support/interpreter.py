"""Runs Mosaic GPU kernels on a CPU, in JAX's interpreter with race detection.

The interpreter lacks some things that our kernels use. They are added here through JAX's private
API: aliased views, asynchronous `wgmma`, predicated and reducing stores, and an error in place of a
hang on a deadlock.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import threading
import typing
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import source_info_util
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret, params, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax._src.state.indexing import NDIndexer, Slice
from jax._src.state.types import AbstractRef, ReshapeTransform
from jax.experimental import io_callback

from rlx_jax import devices
from tests.support import intrinsics

AVAILABLE = jax.__version_info__ >= (0, 12)
DEADLOCK_SECONDS = 30

# With few blocks, each runs several tiles even of a small call.
_SMALL_H100 = dataclasses.replace(devices.H100, cores=2)
_atomic = threading.Lock()
# For each warpgroup, oldest first: (accumulator, operands in shared memory).
_wgmma_in_flight = collections.defaultdict(collections.deque)


@contextlib.contextmanager
def interpret_gpu():
    """Interprets the kernels that are traced and run inside; skips the test on JAX 0.11.

    A race, a misused barrier or a deadlock raises when the result is awaited. Memory starts as NaN.
    """
    if not AVAILABLE:
        pytest.skip("the GPU interpreter runs warp-specialised kernels only from JAX 0.12")
    # Copies that share a slot of the vector clock can hide a race, so give them many.
    settings = params.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=64)
    with (
        mock.patch.multiple(jaxpr_interpret, JaxprInterpreter=_Interpreter, resolve_ref=_resolve),
        mock.patch.object(jaxpr_interpret, "_get_barrier_allocation_key_from_inval", _barrier),
        mock.patch.multiple(callbacks, copy_smem_to_gmem=_copy_smem_to_gmem),
        mock.patch.multiple(shared_memory, Barrier=_ImpatientBarrier),
        # The interpreter tracks a union as a whole, while our warpgroups each use a part of it.
        mock.patch.object(GPURaceDetectionState, "_check_ref_union"),
        mock.patch.object(devices, "compiled_for", return_value=_SMALL_H100),
        params.force_gpu_interpret_mode(settings),
    ):
        try:
            yield
            jax.effects_barrier()
        finally:
            # A failed kernel must not poison the next one.
            jax._src.dispatch.runtime_tokens.clear()
            callbacks.reset_gpu_interpret_mode_state()
            _wgmma_in_flight.clear()


def _resolve(aval, keys, transforms):
    """Finds the buffer behind a ref. Groups of a union with equal shapes share their buffers."""
    if not hasattr(aval, "refs"):
        return keys, transforms
    member, *rest = transforms
    groups = [[(ref.shape, ref.dtype) for ref in jax.tree.leaves(group)] for group in aval.refs]
    first_alike = groups.index(groups[member.alias_group_idx])
    return keys[member.idx - sum(map(len, groups[first_alike : member.alias_group_idx]))], (*rest,)


def _barrier(keys, tree, leaves):
    """Follows a chain of indexers to one barrier."""
    for indexer in jax.tree.unflatten(tree, leaves):
        for axis, index in reversed(list(enumerate(indexer.indices))):
            if not isinstance(index, Slice):
                keys = jax.lax.dynamic_index_in_dim(keys, index, axis, keepdims=False)
    return keys.reshape(keys.shape[-1])


class _Interpreter(jaxpr_interpret.JaxprInterpreter):
    """Adds a rule for each primitive that has a method `rule_<name of the primitive>`."""

    def interpret(self, jaxpr, token, *args):
        # The base class dispatches by a closed `match`, so ours travel as its opaque primitive.
        equations = [
            eqn.replace(primitive=primitives.inline_mgpu_p, params={"original": eqn})
            if hasattr(self, f"rule_{eqn.primitive.name}")
            else eqn
            for eqn in jaxpr.eqns
        ]
        return super().interpret(jaxpr.replace(eqns=equations), token, *args)

    def _interpret_inline_mgpu_p(self, eqn, token, get_inputs):
        if (original := eqn.params.get("original")) is None:
            return self.run_model(eqn, token, get_inputs())
        return getattr(self, f"rule_{original.primitive.name}")(original, token, *get_inputs())

    def on_host(self, function, eqn, token, *args):
        """Calls `function(thread, source_info, *args)` in program order."""

        @callbacks.fail_on_exception
        def call(token, thread, *args):
            function(thread, eqn.source_info, *args)
            return token

        return io_callback(call, callbacks.TOKEN_SHAPE_DTYPE, token, self.thread, *args)

    def run_model(self, eqn, token, inputs):
        function, count = eqn.params["mgpu_fn"], eqn.params["pytree_args"].num_leaves
        closure = inspect.getclosurevars(function).nonlocals
        views = eqn.params["pytree_ref_transforms"].unflatten(inputs[count:])
        arguments = [
            value if view is None else Memory(*_resolve(var.aval, value, view))
            for var, value, view in zip(eqn.invars, inputs, views, strict=False)
        ]
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.outvars]

        @callbacks.fail_on_exception
        def call(token, thread, arguments):
            arguments = [x if isinstance(x, Memory) else np.asarray(x) for x in arguments]
            model = getattr(intrinsics, function.__name__)
            arguments = eqn.params["pytree_args"].unflatten(arguments)
            result = model(_Thread(thread, eqn.source_info), closure, *arguments)
            return token, [np.asarray(result, kind.dtype) for kind in types]

        results = (callbacks.TOKEN_SHAPE_DTYPE, types)
        return io_callback(call, results, token, self.thread, arguments)

    def rule_jit(self, eqn, token, *inputs):
        body = eqn.params["jaxpr"]
        return self.interpret(body, token, *body.consts, *inputs)

    def rule_wgmma_ref(self, eqn, token, accumulator, a, b, *leaves):
        trees = [eqn.params[f"{name}_transforms_tree"] for name in ("acc", "a", "b")]
        transforms = jax.tree_util.treedef_tuple(trees).unflatten(leaves)
        operands = [
            _resolve(var.aval, value, view) if isinstance(var.aval, AbstractRef) else value
            for var, value, view in zip(eqn.invars, (accumulator, a, b), transforms, strict=False)
        ]
        return self.on_host(_start_wgmma, eqn, token, *operands), []

    def rule_wgmma_wait(self, eqn, token):
        return self.on_host(_finish_wgmma, eqn, token, eqn.params["n"]), []

    def rule_wgmma_accumulator_deref(self, eqn, token, accumulator):
        token = self.on_host(_finish_wgmma, eqn, token, eqn.params["wait_n"], accumulator)
        token, value = self._interpret_wgmma_accumulator_deref_p(eqn, token, lambda: [accumulator])
        return token, [value]


class Memory(typing.NamedTuple):
    """A view of a buffer."""

    key: jax.Array
    transforms: tuple

    @property
    def shape(self):
        return _locate(*self)[1].shape

    def at(self, *index):
        return Memory(self.key, (*self.transforms, NDIndexer.from_indices_shape(index, self.shape)))


@dataclasses.dataclass
class _Thread:
    """The memory operations of one warpgroup, each checked for races."""

    thread: object
    source_info: object

    def read(self, memory):
        place, clock = _locate(*memory), _memory().incr_clock(self.thread).generic_clock
        callbacks.get_races().check_read(self.thread, clock, *place, source_info=self.source_info)
        return _read(place, self.thread)

    def write(self, memory, value):
        place, clock = _locate(*memory), _memory().incr_clock(self.thread).generic_clock
        callbacks.get_races().check_write(self.thread, clock, *place, source_info=self.source_info)
        _memory().store_buffer_content(*place, value, self.thread, increment_clock=False)

    def add_atomically(self, memory, value):
        return _add(_locate(*memory), value, self.thread)

    def commit(self):
        callbacks.commit_smem(token=None, mesh_location=None, thread=self.thread)

    def start_matmul(self, commit):
        in_flight = _wgmma_in_flight[self.thread]
        joins = in_flight and in_flight[-1][0] == "open"
        in_flight.append((None if commit else "open", in_flight.pop()[1] if joins else []))

    def read_for_tensor_core(self, memory):
        place = _locate(*memory)
        _check_tensor_core_reads(self.thread, self.source_info, [place])
        _wgmma_in_flight[self.thread][-1][1].append(place)
        return _read(place, self.thread)


def _memory():
    return callbacks._get_shared_memory()


def _locate(key, transforms=()):
    key = shared_memory.HostAllocationKey.from_array(key)
    # A reshape comes last, and only gives TMA longer rows of the same bytes.
    transforms = tuple(view for view in transforms if not isinstance(view, ReshapeTransform))
    return key, _memory().access(key, jax.tree.map(int, transforms))


def _read(place, thread):
    return _memory().get_buffer_content(*place, thread, increment_clock=False)[0]


def _add(place, value, thread):
    with _atomic:
        old = _read(place, thread).copy()
        total = np.asarray(old + value, old.dtype)
        _memory().store_buffer_content(*place, total, thread, increment_clock=False)
        return old


def _check_tensor_core_reads(thread, source_info, places):
    memory = _memory()
    with memory.lock:
        # The tensor core borrows the clock slot of the warpgroup's last warp.
        memory.clocks[thread].inc(memory.thread_to_vc_position(thread.warp(3)))
        clock = memory.clocks[thread].async_smem_clock.copy()
    for place in places:
        callbacks.get_races().check_read(thread, clock, *place, source_info=source_info)


def _start_wgmma(thread, source_info, accumulator, *operands):
    places, matrices = [], []
    for operand in operands:
        if isinstance(operand, tuple):
            places.append(_locate(*operand))
            operand = _read(places[-1], thread)
        matrices.append(np.asarray(operand).astype(np.float32))
    _check_tensor_core_reads(thread, source_info, places)
    accumulator = _locate(*accumulator)
    with np.errstate(all="ignore"):
        _add(accumulator, np.matmul(*matrices), thread)
    _wgmma_in_flight[thread].append((accumulator[0], places))


def _finish_wgmma(thread, source_info, leave, accumulator=None):
    """Operands are read again when a `wgmma` is awaited, so releasing one early is a race."""
    in_flight = _wgmma_in_flight[thread]
    while leave is not None and len(in_flight) > int(leave):
        _check_tensor_core_reads(thread, source_info, in_flight.popleft()[1])
    if accumulator is not None and _locate(accumulator)[0] in [key for key, _ in in_flight]:
        where = source_info_util.summarize(source_info)
        raise RuntimeError(f"an accumulator is used while its wgmma is in flight, at {where}")


_plain_copy_smem_to_gmem = callbacks.copy_smem_to_gmem


@callbacks.fail_on_exception
def _copy_smem_to_gmem(*, token, thread, predicate, reduction_op, **copy):
    taken = predicate is None or bool(predicate)
    if taken and reduction_op is None:
        return _plain_copy_smem_to_gmem(
            token=token, thread=thread, predicate=None, reduction_op=None, **copy
        )
    memory = _memory()
    clock = memory.incr_clock(thread)
    if taken:
        assert reduction_op == "add", "only addition is modelled"
        source, (key, window) = (
            _locate(copy[f"{side}_allocation_key_as_array"], copy[f"{side}_transforms"])
            for side in ("src", "dst")
        )
        clock.inc(memory.get_next_tma_thread_id())
        check = functools.partial(callbacks.get_races().check_read, thread, clock.async_smem_clock)
        check(*source, copy["source_info"])
        check(key, window, copy["source_info"])
        shape, values = memory.buffer_shape_and_dtype(key).shape, _read(source, thread)
        if inside := callbacks._clip_store_to_shape(window, values.reshape(window.shape), shape):
            _add((key, inside[0]), inside[1], thread)
    # A skipped copy still commits a group, which `wait_smem_to_gmem` counts.
    memory.add_copy_smem_to_gmem_clocks(thread, clock, clock)
    return token


class _ImpatientCondition(threading.Condition):
    def wait(self):
        if not super().wait(DEADLOCK_SECONDS):
            raise TimeoutError


class _ImpatientBarrier(shared_memory.Barrier):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cv = _ImpatientCondition()

    def wait(self, thread, logging_info):
        try:
            super().wait(thread, logging_info)
        except TimeoutError:
            where = source_info_util.summarize(logging_info.source_info)
            raise RuntimeError(f"deadlock: {thread} waits on {self} at {where}") from None
