"""The matrix instructions of each GPU architecture, for 16-bit operands."""

import re
from typing import NamedTuple

_INTO_FLOAT32 = (("float16", "float32"), ("bfloat16", "float32"))
_NVIDIA_DTYPES = (*_INTO_FLOAT32, ("float16", "float16"))
_AMD_DTYPES = (*_NVIDIA_DTYPES, ("bfloat16", "bfloat16"))


class Instruction(NamedTuple):
    """`acc[M,N] += a[M,K] @ b[K,N]`, with the matrices spread over the registers of `lanes`."""

    name: str
    lanes: int
    shapes: tuple[tuple[int, int, int], ...]  # (M, N, K)
    dtypes: tuple[tuple[str, str], ...]  # Of the operands, and of the accumulator.


_RDNA3 = Instruction("rdna3", 32, ((16, 16, 16),), _AMD_DTYPES)
_RDNA4 = Instruction("rdna4", 32, ((16, 16, 16),), _AMD_DTYPES)
_MMA = Instruction("mma", 32, ((16, 8, 16),), _NVIDIA_DTYPES)
_WGMMA = Instruction("wgmma", 128, tuple((64, n, 16) for n in range(8, 257, 8)), _NVIDIA_DTYPES)

_BY_NAME = {
    r"rdna3|gfx11[05]\d": (_RDNA3,),
    r"rdna4|gfx120\d": (_RDNA4,),
    r"wgmma": (_WGMMA,),
    r"sm_90a?": (_WGMMA, _MMA),
    r"mma|sm_(8\d|1[0-2]\d[af]?)": (_MMA,),
}


def instructions(name: str) -> tuple[Instruction, ...]:
    """Those of an architecture such as "gfx1100", "gfx1201" or "sm_90", the fastest first."""
    for pattern, found in _BY_NAME.items():
        if re.fullmatch(pattern, name.lower()):
            return found
    raise ValueError(
        f"no matrix instruction is known for {name!r}; pass 'rdna3', 'rdna4', 'mma', 'wgmma', or "
        "an architecture that has one: gfx110x, gfx115x, gfx120x, or sm_80 and later"
    )
