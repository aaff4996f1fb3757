"""What the kernels' inline Mosaic GPU operations mean, for the interpreter.

Each model runs on the host as `model(thread, closure, *arguments)`. `closure` holds the variables
that the inline function closes over, and a reference arrives as a `Memory`.
"""

import numpy as np


def multiply(thread, closure, right, left, addend=0):
    def matrix(memory, description):
        pieces = thread.read_for_tensor_core(memory)
        block = np.concatenate(list(pieces), axis=1).astype(np.float64)
        # The instruction contracts 16 features at a time, padding included.
        features = depth if contracts_features[id(description)] else description.features
        return block[:, :features].T if description.transposed else block[:, :features]

    a, b = closure["left"], closure["right"]
    depth = -(-b.shape[0] // 16) * 16
    contracts_features = {id(a): not getattr(a, "transposed", True), id(b): b.transposed}
    thread.start_matmul()
    left = matrix(left, a) if hasattr(a, "features") else np.asarray(left, np.float64)
    with np.errstate(all="ignore"):
        # In float64, so that transposed scores round alike, as they do on the tensor cores.
        return addend + left @ matrix(right, b)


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


MODELS = {
    m.__name__: m for m in (multiply, load, store, increment, clear, spin, publish, vote, fence)
}
