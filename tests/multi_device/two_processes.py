"""One of two processes, each with one device. Takes the coordinator's address and its index."""

import functools
import sys

import jax
import numpy as np
from jax import P

from tests.multi_device.ring import NAMES, on_ring, qkv, reference, ring_of
from tests.multi_device.support import attend, both_passes, placed


def main(coordinator, index):
    jax.distributed.initialize(
        coordinator,
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=120,
    )
    mesh = ring_of(2)
    assert jax.local_device_count() == 1
    arguments = qkv(6, 6)
    expected = jax.device_get(reference(arguments, is_causal=True))
    calls = {
        P(None, "ring"): on_ring(mesh, is_causal=True),
        P("ring"): functools.partial(attend, is_causal=True),
    }
    for spec, call in calls.items():
        results = jax.jit(both_passes(call))(placed(arguments, mesh, dict.fromkeys(NAMES, spec)))
        for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
            assert not got.is_fully_addressable
            for shard in got.addressable_shards:
                np.testing.assert_allclose(shard.data, want[shard.index], atol=2e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
