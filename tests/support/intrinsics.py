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
    thread.start_matmul()
    left = planes(lefts[0], a, not a.transposed) if isinstance(a, Matrix) else np.float64(lefts)
    right = planes(right, b, b.transposed)
    # In float64, so that transposed scores round alike, as they do on the tensor cores.
    with np.errstate(all="ignore"):
        return sum(addends) + sum(left[i] @ right[j] for i, j in PLANE_PAIRS[len(right)])


def load_window(thread, closure, source, row, column, rows):
    height, width = closure["shape"]
    inside = thread.read(source)[:rows][row : row + height, column : column + width]
    return np.pad(inside, ((0, height - inside.shape[0]), (0, width - inside.shape[1])))


def store_window(thread, closure, target, row, column, values):
    height, width = target.shape
    values = values[: max(height - row, 0), : max(width - column, 0)]
    if values.size:
        rows, columns = (slice(int(i), int(i) + n) for i, n in zip((row, column), values.shape, strict=True))
        thread.write(target.at(rows, columns), values)


def load_transposed(thread, closure, block, *indices):
    return np.concatenate(list(thread.read(block)), axis=1).T


def load(thread, closure, source, *indices):
    assert all(index.min() >= 0 for index in indices), "a gather is out of bounds"
    return thread.read(source)[indices]


def store(thread, closure, target, indices, values):
    inside = indices[indices < closure["ref"].shape[0]]
    if len(inside):
        thread.write(target.at(slice(inside[0], inside[-1] + 1)), values[: len(inside)])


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
