"""The knobs and cost model of the float and the blockwise matmuls.

Both have two kernels, which give the same bits: ordered sums for a few rows, and register tiles
for more. Where the rows are counted at run time, the kernel that does not suit has no blocks.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import product

from qcompile.graph import Extent, dims
from qcompile.schedules.core.knobs import Space
from qcompile.schedules.cuda.matrices import GemmSizes, tiles
from qcompile.schedules.cuda.ordered_sums import LOADERS, TURNS, loaders_and_turns
from qcompile.schedules.cuda.threads import FETCH_CYCLES, SHARED_BYTES, WARP
from qcompile.targets import Gpu

_FEWEST_TILED_ROWS = 5
_SCHEDULERS = 4  # of a multiprocessor; each issues one instruction in a cycle
_FETCH_INSTRUCTIONS = 20  # for a piece, with its address
_RESULT_INSTRUCTIONS = 15


@dataclass(frozen=True)
class GemmKnobs:
    rows: int  # of a thread block's tile
    columns: int
    thread_rows: int  # of a thread's register tile
    thread_columns: int
    depth: int  # the K block, in words of the left operand
    loaders: int = 1  # for a few rows: the warps that compute terms
    turns: int = 1  # and the terms that each of their threads has in flight

    @property
    def across(self) -> int:
        return self.columns // self.thread_columns

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.across

    @property
    def staged_words(self) -> int:
        return (self.rows + self.columns) * self.depth

    @property
    def fetched_pieces(self) -> int:
        """By one thread, for each K block."""
        return sum(tiles(side * self.depth, 4 * self.threads) for side in (self.rows, self.columns))


def is_tiled(sizes: GemmSizes) -> Extent:
    """1 at the sizes that take register tiles, and 0 at those that take ordered sums."""
    return dims.at_least(sizes.rows, _FEWEST_TILED_ROWS)


@cache
def all_gemm_tilings() -> list[GemmKnobs]:
    """Those that fit registers, shared memory and the instruction cache."""
    every = (
        GemmKnobs(down * rows, across * columns, rows, columns, depth)
        for down, across, rows, columns, depth in product(
            (8, 16, 32), (8, 16), (1, 2, 4, 8), (1, 2, 4), (16, 32, 64, 128)
        )
    )
    return [
        knobs
        for knobs in every
        if 128 <= knobs.threads <= 256
        and knobs.fetched_pieces <= 8
        and knobs.thread_rows * knobs.thread_columns * knobs.depth <= 512
        and 4 * knobs.staged_words <= SHARED_BYTES // 2
    ]


def gemm_space(
    sizes: GemmSizes,
    terms: Extent,
    target: Gpu,
    fits: Callable[[GemmKnobs], bool] = lambda _: True,
) -> Space[GemmKnobs]:
    """The reduction's length is in words. `terms` is the length of a row's ordered sums."""
    typical = sizes.typical
    typical = replace(typical, rows=max(typical.rows, _FEWEST_TILED_ROWS))
    ranked = sorted(
        filter(fits, all_gemm_tilings()),
        key=lambda knobs: (_cycles(knobs, typical, target), astuple(knobs)),
    )
    if is_tiled(sizes) == 1:
        return Space(ranked)
    loaders, turns = loaders_and_turns(terms)
    ranked = [replace(knobs, loaders=loaders, turns=turns) for knobs in ranked]
    free = {"loaders": LOADERS, "turns": TURNS}
    return Space(ranked[:1] if is_tiled(sizes) == 0 else ranked, free)


def _cycles(knobs: GemmKnobs, sizes: GemmSizes, target: Gpu) -> float:
    """The busiest multiprocessor's time: its work, and the waits that it cannot overlap."""
    results = knobs.thread_rows * knobs.thread_columns
    # A load of four words takes shared memory for two cycles.
    loads = knobs.depth * (knobs.thread_rows / 2 + knobs.thread_columns)
    instructions = 2 * results * knobs.depth + loads + knobs.fetched_pieces * _FETCH_INSTRUCTIONS
    warps, k_blocks = knobs.threads // WARP, tiles(sizes.reduction_length, knobs.depth)
    per_k_block = warps * max(instructions / _SCHEDULERS, loads)
    epilogue = warps * results * _RESULT_INSTRUCTIONS / _SCHEDULERS
    counts = sizes.gemms, tiles(sizes.rows, knobs.rows), tiles(sizes.columns, knobs.columns)
    blocks = tiles(math.prod(counts), target.multiprocessors)
    waves = tiles(blocks * knobs.threads, target.threads_per_multiprocessor)
    waiting = waves * (FETCH_CYCLES + k_blocks * max(FETCH_CYCLES, per_k_block))
    work = blocks * (k_blocks * per_k_block + epilogue)
    return max(work, waiting) + min(work, waiting) / 4
