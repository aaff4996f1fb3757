"""Meshes, and what a compiled program sends between devices."""

import re

import jax
import jax.numpy as jnp

import rlx_jax
from tests.test_transforms import normal

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


def arrays(**shapes):
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def placed(arguments, mesh, specs):
    """Each of `arguments` sharded by its entry in `specs`, or else replicated."""
    return {
        name: jax.device_put(x, jax.NamedSharding(mesh, specs.get(name, jax.P())))
        for name, x in arguments.items()
    }


def attend(arguments, **options):
    packed = "qkv" in arguments
    function = rlx_jax.packed_attention if packed else rlx_jax.dot_product_attention
    return function(**arguments, return_residual=True, **options)


def both_passes(function):
    """The results, and the gradients of a loss that reads every element of them."""

    def loss(arguments):
        output, residual = results = function(arguments)
        finite = jnp.where(residual == -jnp.inf, 0, residual)
        return jnp.sin(output.astype(finite.dtype)).sum() + jnp.cos(finite).sum(), results

    return jax.grad(loss, has_aux=True)


def moves(hlo):
    """The collectives that move arrays between devices, as opposed to summing them."""
    return set(re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", hlo))
