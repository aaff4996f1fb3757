"""The main loops of the backward kernel's consumers where a head is too wide for `backward_walk`.

Both have the same 64 keys. The first computes the weights and holds dV. It hands the weights to
the second, which computes the gradient of the scores and holds dK.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import matmul, sums
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.backward_scores import Step
from rlx_jax.backends.hopper.persistent import Source, Tile
from rlx_jax.backends.hopper.score_sums import ScoreSums


def sum_values(kernel: Kernel, _: Source, consumer: Array) -> None:
    shared, dim = kernel.shared, kernel.problem.geometry.value_dim

    def compute(tile: Tile, count: Array, steps_before: Array) -> None:
        def step(step: Array, d_value: Array) -> Array:
            block = Step.begin(kernel, tile, consumer, step, steps_before + step)
            used, factors = block.weights(block.start_products(count).wait())
            slot = shared.score_ring.acquire(steps_before + step)
            for target, factor in zip(kernel.factors(slot), factors, strict=True):
                sums.write(target, factor)
            plgpu.barrier_arrive(shared.score_ring.produced.at[slot])
            d_value = matmul.start(used, kernel.streamed(block.stage)[1], d_value).wait()
            shared.query_ring.release(steps_before + step)
            return d_value

        d_value = lax.fori_loop(jnp.int32(0), kernel.steps(tile), step, matmul.zeros(dim))
        shared.queue.ring.release(count)
        kernel.store_keys(d_value, tile, consumer, is_key=False)

    shared.score_ring.drain(kernel.consume(compute))


def sum_keys(kernel: Kernel, _: Source, consumer: Array) -> None:
    shared, dim = kernel.shared, kernel.problem.geometry.head_dim

    def compute(tile: Tile, count: Array, steps_before: Array) -> None:
        def step(step: Array, d_key: Array) -> Array:
            block = Step.begin(kernel, tile, consumer, step, steps_before + step)
            d_weights = block.start_d_weights(count).wait()
            handed = kernel.factors(shared.score_ring.wait(steps_before + step))
            d_scores = block.score_gradient([*map(sums.load, handed)], d_weights)
            shared.score_ring.release(steps_before + step)
            d_key = matmul.start(d_scores, kernel.streamed(block.stage)[0], d_key).wait()
            shared.query_ring.release(steps_before + step)
            return d_key

        d_key = lax.fori_loop(jnp.int32(0), kernel.steps(tile), step, matmul.zeros(dim))
        shared.queue.ring.release(count)
        ScoreSums(kernel, tile, consumer).close()
        kernel.store_keys(d_key, tile, consumer, is_key=True)

    kernel.consume(compute)
