"""The knobs of the tensor-core template, and the rule for their defaults."""

import math
from dataclasses import astuple, dataclass
from functools import cache
from itertools import product, starmap

from qcompile.schedules.cuda.intrinsics import PIECE, WORDS
from qcompile.schedules.cuda.matrices import Sizes, tiles
from qcompile.schedules.cuda.threads import SHARED_BYTES, WARP
from qcompile.targets import Gpu

TILE = 16  # the rows and the columns of one wmma
# wmma wants addresses that are multiples of 32 bytes; one such step moves a row to other banks.
_SKEW = 8

# Round figures, which no measurement has refined yet.
_FETCH_CYCLES = 600
_BYTES_PER_CYCLE = 32  # from the L2 cache to one multiprocessor
_PRODUCTS_PER_CYCLE = 2048
_RESULTS_PER_CYCLE = 2
_INDEXING_CYCLES = 20  # for each warp, at its start and in each step


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a block's tile
    columns: int
    depth: int  # the terms that are in shared memory at a time
    warps_down: int
    warps_across: int
    slices: int  # warps that share the same results, and take turns along the terms

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across * self.slices

    @property
    def pieces(self) -> int:
        return self.depth // PIECE

    @property
    def warp_tiles(self) -> tuple[int, int]:
        return self.rows // (TILE * self.warps_down), self.columns // (TILE * self.warps_across)

    @property
    def piece_stride(self) -> int:
        """Staged operands lie as [piece, row or column, word], so that a tile is contiguous."""
        return (self.rows + self.columns) * WORDS + _SKEW

    @property
    def sum_stride(self) -> int:
        return self.columns + _SKEW

    @property
    def sum_words(self) -> int:
        return self.slices * self.rows * self.sum_stride

    @property
    def shared_words(self) -> int:
        """The sums take the operands' place."""
        return max(self.pieces * self.piece_stride, self.sum_words)

    def grid(self, sizes: Sizes) -> tuple[int, int, int]:
        return sizes.products, tiles(sizes.rows, self.rows), tiles(sizes.columns, self.columns)

    def blocks(self, sizes: Sizes) -> int:
        return math.prod(self.grid(sizes))


@cache
def all_tilings() -> list[Tiling]:
    """Those that fit registers and shared memory. Each is right for any problem."""

    def fits(tiling: Tiling) -> bool:
        fetched = (tiling.rows + tiling.columns) * tiling.pieces / tiling.threads
        return (
            1 <= math.prod(tiling.warp_tiles) <= 8
            and 128 <= tiling.threads <= 256
            and tiling.slices <= tiling.pieces
            and fetched <= 6
            and 4 * tiling.shared_words <= SHARED_BYTES
        )

    sides, counts = (16, 32, 64, 128), (1, 2, 4, 8)
    knobs = product(sides, sides, (16, 32, 64, 128, 256, 512), counts, counts, counts)
    return list(filter(fits, starmap(Tiling, knobs)))


@cache
def default_tiling(sizes: Sizes, target: Gpu) -> Tiling:
    def cycles(tiling: Tiling) -> float:
        """Of the busiest multiprocessor: its work, and the waits that its blocks cannot overlap."""
        steps, results = tiles(sizes.terms, tiling.depth), tiling.rows * tiling.columns
        down, across = tiling.warp_tiles
        fetching = (tiling.rows + tiling.columns) * tiling.depth / _BYTES_PER_CYCLE
        # Small warp tiles read their operands from shared memory more often.
        multiplying = results * tiling.depth / _PRODUCTS_PER_CYCLE * (1 / down + 1 / across)
        finishing = results * (1 + tiling.slices / 8) / _RESULTS_PER_CYCLE
        blocks = tiles(tiling.blocks(sizes), target.multiprocessors)
        resident = min(
            target.threads_per_multiprocessor // tiling.threads,
            2 * SHARED_BYTES // (4 * tiling.shared_words),
        )
        indexing = (steps + 2) * tiling.threads // WARP * _INDEXING_CYCLES
        work = blocks * (steps * (fetching + multiplying) + indexing + finishing)
        return work + tiles(blocks, resident) * (steps + 1) * _FETCH_CYCLES

    return min(all_tilings(), key=lambda tiling: (cycles(tiling), -tiling.threads, astuple(tiling)))
