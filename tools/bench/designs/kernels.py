"""The kernels of the design comparison."""

import triton
import triton.language as tl

TILE = tl.constexpr(4096)  # of int32


@triton.jit
def neighbour(
    weights: tl.tensor,
    result: tl.tensor,
    result_words: tl.int32,
    tiles: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Stands for one of the model's kernels. It reads `weights`, which are zero.

    It then rewrites `result` unchanged, which leaves that in the L2 cache as its producer would.
    With `overlaps` it loads its first tile before the previous kernel has ended.
    """
    lanes, program = tl.arange(0, TILE), tl.program_id(0)
    mine = weights + program * tiles * TILE + lanes
    bits = tl.load(mine)
    if overlaps:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    for tile in tl.static_range(1, tiles):
        bits |= tl.load(mine + tile * TILE)
    at = program * TILE + lanes
    is_due = (at < result_words) | (bits != 0)  # so that the compiler keeps the loads
    tl.store(result + at, tl.load(result + at, mask=is_due), mask=is_due)


@triton.jit
def empty(unused: tl.tensor) -> None:
    pass
