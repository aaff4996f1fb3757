"""The maths of attention, written once: pure functions of values and index arrays."""
