"""What the kernels' inline Mosaic GPU operations mean, for the interpreter.

Each model runs on the host as `model(thread, closure, *arguments)`. `closure` holds the variables
that the inline function closes over, and a reference arrives as a `Memory`.
"""

import numpy as np

from rlx_jax.backends.hopper.matmul import PLANE_PAIRS, Matrix


def multiply(thread, closure, right, lefts, addends):
    def planes(memory, description, contracts_features):
        block = np.concatenate(list(thread.read_for_tensor_core(memory).swapaxes(0, 1)), axis=2)
        # The instruction takes 16 contracted and 8 other features at a time, padding included.
        step = 16 if contracts_features else 8
        block = block[..., : -(-description.features // step) * step].astype(np.float64)
        return block.mT if description.transposed else block

    a, b = closure["left"], closure["right"]
    thread.start_matmul(closure["commit"])
    left = planes(lefts[0], a, not a.transposed) if isinstance(a, Matrix) else np.float64(lefts)
    right = planes(right, b, b.transposed)
    left = left[..., : right.shape[1]]
    # In float64, so that transposed scores round alike, as they do on the tensor cores.
    with np.errstate(all="ignore"):
        return sum(addends) + sum(left[i] @ right[j] for i, j in PLANE_PAIRS[len(right)])


def load_window(thread, closure, source, corner, ends):
    array = thread.read(source).T if closure["transposed"] else thread.read(source)
    inside = array[_window(corner, ends, closure["shape"])]
    return np.pad(
        inside, [(0, n - got) for n, got in zip(closure["shape"], inside.shape, strict=True)]
    )


def gather_rows(thread, closure, source, indices, first, end):
    rows, width = thread.read(source)[tuple(indices)], closure["width"]
    return np.pad(rows, ((0, 0), (0, width + first)))[:, first : first + width] if width else rows


def store_window(thread, closure, target, corner, ends, values):
    window = _window(corner, ends, values.shape)
    inside = values[tuple(slice(axis.stop - axis.start) for axis in window)]
    if closure["transposed"]:
        window, inside = window[::-1], inside.T
    if inside.size and closure["add"]:
        thread.add_atomically(target.at(*window), inside)
    elif inside.size:
        thread.write(target.at(*window), inside)


def _window(corner, ends, shape):
    assert min(corner) >= 0, "a window starts before its array"
    axes = zip(map(int, corner), map(int, ends), shape, strict=True)
    return tuple(slice(start, max(start, min(start + size, end))) for start, end, size in axes)


def load_transposed(thread, closure, block):
    return np.concatenate(list(thread.read(block)), axis=1).T


def store_transposed(thread, closure, block, values):
    thread.write(block, np.stack(np.split(values.T, block.shape[0], axis=1)))


def prefetch_rows(thread, closure, matrix, first_row):
    assert first_row >= 0


def unpack(thread, closure, values):
    return values


def search(thread, closure, values):
    return thread.read(values).any()


def increment(thread, closure, counter, mailbox):
    thread.write(mailbox, thread.add_atomically(counter, 1))


def clear(thread, closure, block, first_row):
    rows = block.at(slice(None), slice(int(first_row), None))
    thread.write(rows, np.zeros_like(thread.read(rows)))


def spin(thread, closure, counter, count):
    # The interpreter runs blocks one after another, so whatever is awaited must have happened.
    assert thread.add_atomically(counter, 0) >= count, "a block waits for one that has not run"


def publish(thread, closure, counter, count):
    thread.add_atomically(counter, count - thread.add_atomically(counter, 0))


def vote(thread, closure, flags):
    return flags.any()


def fence(thread, closure):
    thread.commit()
