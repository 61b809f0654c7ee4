"""The tensor-core template's knobs and cost model."""

import math
from dataclasses import astuple, dataclass
from functools import cache
from itertools import product, starmap

from qcompile.schedules.core.knobs import Space
from qcompile.schedules.cuda.intrinsics import PIECE, WORDS
from qcompile.schedules.cuda.matrices import GemmSizes, tiles
from qcompile.schedules.cuda.threads import FETCH_CYCLES, SHARED_BYTES, WARP
from qcompile.schedules.cuda.wmma import TILE
from qcompile.targets import Gpu

# Words of padding against bank conflicts, which wmma wants in multiples of 32 bytes. A warp stores
# accumulators in four rows at a time, eight words of each, so rows lie an odd multiple of it apart.
SKEW = 8
# Eight threads stage their pieces at a time. Skews can set at most this many of one line apart.
PIECES_TOGETHER = WARP // SKEW

# Round figures, which no measurement has refined yet.
_BYTES_PER_CYCLE = 32  # from the L2 cache to one multiprocessor
_PRODUCTS_PER_CYCLE = 2048
_RESULTS_PER_CYCLE = 2
_INDEXING_CYCLES = 20  # for each warp, at its start and in each K block


@dataclass(frozen=True)
class BlockTiling:
    rows: int  # rows of a thread block's tile
    columns: int
    depth: int  # the K block: reduction elements that are in shared memory at a time
    warps_down: int
    warps_across: int
    slices: int  # split-K: warps that share the same results, and divide each K block

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across * self.slices

    @property
    def pieces(self) -> int:
        return self.depth // PIECE

    @property
    def piece_skew(self) -> int:
        """The padding after the same piece of all lines, which puts the next in other banks."""
        return WARP // min(self.pieces, PIECES_TOGETHER) % WARP

    @property
    def warp_tiles(self) -> tuple[int, int]:
        return self.rows // (TILE * self.warps_down), self.columns // (TILE * self.warps_across)

    @property
    def turns(self) -> int:
        """The pieces of a K block that one warp multiplies."""
        return self.pieces // self.slices

    @property
    def shared_words(self) -> int:
        staged = self.pieces * ((self.rows + self.columns) * WORDS + 2 * self.piece_skew)
        return staged + self.slices * self.rows * (self.columns + SKEW)

    def blocks(self, sizes: GemmSizes) -> int:
        return sizes.gemms * tiles(sizes.rows, self.rows) * tiles(sizes.columns, self.columns)


@cache
def all_tilings() -> list[BlockTiling]:
    """The tilings that fit registers and shared memory. Each is valid for any problem."""

    def fits(tiling: BlockTiling) -> bool:
        fetched = (tiling.rows + tiling.columns) * tiling.pieces / tiling.threads
        # The compiler unrolls a loop over single pieces, and eight tiles then spill.
        most_tiles = 8 if tiling.pieces > 1 else 4
        return (
            1 <= math.prod(tiling.warp_tiles) <= most_tiles
            and 128 <= tiling.threads <= 256
            and tiling.slices <= tiling.pieces
            and fetched <= 6
            and 4 * tiling.shared_words <= SHARED_BYTES
        )

    sides, counts = (16, 32, 64, 128), (1, 2, 4, 8)
    knobs = product(sides, sides, (16, 32, 64, 128, 256, 512), counts, counts, counts)
    return list(filter(fits, starmap(BlockTiling, knobs)))


@cache
def tilings(sizes: GemmSizes, target: Gpu) -> Space[BlockTiling]:
    def cycles(tiling: BlockTiling) -> float:
        """The busiest multiprocessor's time: its work, and the waits that it cannot overlap."""
        k_blocks, results = (
            tiles(sizes.reduction_length, tiling.depth),
            tiling.rows * tiling.columns,
        )
        down, across = tiling.warp_tiles
        fetching = (tiling.rows + tiling.columns) * tiling.depth / _BYTES_PER_CYCLE
        # Small warp tiles read their operands from shared memory more often.
        multiplying = results * tiling.depth / _PRODUCTS_PER_CYCLE * (1 / down + 1 / across)
        epilogue = results * (1 + tiling.slices / 8) / _RESULTS_PER_CYCLE
        blocks = tiles(tiling.blocks(sizes), target.multiprocessors)
        resident = min(
            target.threads_per_multiprocessor // tiling.threads,
            2 * SHARED_BYTES // (4 * tiling.shared_words),
        )
        indexing = (k_blocks + 2) * tiling.threads // WARP * _INDEXING_CYCLES
        work = blocks * (k_blocks * (fetching + multiplying) + indexing + epilogue)
        return work + tiles(blocks, resident) * (k_blocks + 1) * FETCH_CYCLES

    return Space(sorted(all_tilings(), key=lambda t: (cycles(t), -t.threads, astuple(t))))
