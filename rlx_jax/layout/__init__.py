"""Where data lies: nested layouts, the geometry of a call, BlockSpecs and matrix fragments."""

from rlx_jax.layout.blocks import block_slices, block_spec
from rlx_jax.layout.fragments import Fragment, fragment
from rlx_jax.layout.geometry import Geometry, Placement
from rlx_jax.layout.instruction_sets import Instruction, instructions
from rlx_jax.layout.nested import Layout

__all__ = [
    "Fragment",
    "Geometry",
    "Instruction",
    "Layout",
    "Placement",
    "block_slices",
    "block_spec",
    "fragment",
    "instructions",
]
