"""Tests that need several devices. `tests/test_sharding.py` runs them in processes of their own."""
