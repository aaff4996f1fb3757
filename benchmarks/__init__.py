"""Times rlx_jax beside its peers: `python -m benchmarks --help`."""
