"""Where data lies: nested layouts, the geometry and strides of a call, and BlockSpecs."""

from rlx_jax.layout.blocks import block_slices, block_spec
from rlx_jax.layout.geometry import Geometry, Placement
from rlx_jax.layout.nested import Layout

__all__ = ["Geometry", "Layout", "Placement", "block_slices", "block_spec"]
