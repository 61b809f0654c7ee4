"""The contraction template's knobs, and the cost model that ranks them for a target.

The unit of cost is the time to issue one dot-product instruction.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.knobs import BOTH, Space, by_cost
from qcompile.schedules.core.problem import Geometry
from qcompile.schedules.cpu.gemm.runs import k_blocks_of
from qcompile.schedules.cpu.gemm.staging import staged_rows
from qcompile.schedules.tir.loops import divisors, round_up
from qcompile.targets import Target

# The number of independent accumulators that hides the instruction's latency.
_LATENCY = 10
# A reduction of at most this many K blocks is unrolled completely.
_UNROLLED_K_BLOCKS = 8
# Where no loop is left of the reduction, LLVM spills a NEON tile with more accumulators than this.
_UNLOOPED_ACCUMULATORS = 16
# A reduction of at least this many K blocks is worth unrolling by four.
_LONG_K_BLOCKS = 32
# Registers for weights that are used once, so that a load can run ahead of its use.
_STREAMING_REGISTERS = 2
# The most pixels whose addresses fit the general registers, if they are not evenly spaced.
MOST_ADDRESSES = 8
# The cost of finding one of those addresses, and the cost if only the last tile is uneven.
_ADDRESSING, _CLAMPING = 8, 2
# With this many input channels each pixel has its own cache lines, which may all map to one set.
_ALIASING_INPUTS, _CACHE_WAYS = 32, 8
# Paired tiles need many pixels, so they shun only the distances that do crowd them into few sets.
_ALIASING_BYTES = 1024
# How many of a panel's accumulators can wait in registers for the rest of their block, and the cost
# of each further one.
_WAITING_ACCUMULATORS, _WAITING = 16, 0.3
# The cost on NEON of storing a register of accumulators, and loading it again for the epilogue.
_THROUGH_MEMORY = 4
# The most registers of accumulators whose epilogue is unrolled.
_UNROLLED_ACCUMULATORS = 36
# With more tiles than this, it matters little that the first one waits for the weights.
_MOST_COLD_TILES = 48
# Bytes stored per issued instruction.
_STORED_BYTES = 32
# Below this cost, waking a second thread takes more time than it saves.
PARALLEL_COST = 8192
# The largest register tile on any CPU.
MOST_PIXELS, MOST_VECTORS = 16, 8


@dataclass(frozen=True)
class Tiling:
    pixels: int  # output pixels of a register tile
    vectors: int  # vectors of output channels in a register tile
    block: int  # channels that go through the epilogue together; divides a group's outputs
    rows: int  # output rows of a band; divides the output's rows if all sizes are fixed
    banded: bool  # whether threads take bands, rather than tiles
    blocks_outermost: bool
    threaded: bool
    unroll: int = 1  # K blocks in one iteration of the reduction loop
    prefetched: bool = False  # whether a block's tiles fetch the next block's weights
    paired: bool = False  # whether a vector holds two pixels; `vectors` then counts halves


def imbalance(tasks: int, threads: int) -> float:
    """How much longer the busiest thread works than the average one."""
    return round_up(tasks, threads) / tasks


def strips(width: int, target: Target) -> int:
    """How many vectors cover `width` bytes in the epilogue: whole ones, then ever shorter tails."""
    whole, rest = divmod(width, target.vector_bytes)
    return whole + rest.bit_count()


def is_small_tile(pixels: int, block: int, target: Target) -> bool:
    """Whether its epilogue is unrolled, and vectorized across its pixels."""
    return pixels * block <= _UNROLLED_ACCUMULATORS * target.vector_bytes // 4


def block_cost(outputs: int, block: int, panel: int, vector_cost: float, target: Target) -> float:
    """One pixel's cost, where a vector of accumulators costs `vector_cost`."""
    lanes = target.vector_bytes // 4
    epilogue = 3 * math.ceil(block / lanes) + 3 * strips(block, target) + 2
    # A tile's accumulators should stay in the L1 cache, and leave most of it to the operands.
    spill = 1 + 0.02 * math.log2(max(1, block / max(panel, target.vector_bytes)))
    return outputs // block * (round_up(block, panel) / lanes * vector_cost + epilogue) * spill


def register_tiles(dot: Dot, target: Target) -> list[tuple[int, int]]:
    """The pixels and vectors of each tile whose accumulators and operands fit the registers."""

    def registers(pixels: int, vectors: int) -> int:
        if dot.paired:
            return pixels // 2 * (vectors + 1) + _STREAMING_REGISTERS + 1
        acc = pixels * vectors * dot.registers
        # Where registers hold every pixel's activations, the weights stream through instead.
        held = pixels + dot.shuffles * dot.words * pixels // dot.pixels
        return (
            acc
            + (held + _STREAMING_REGISTERS if dot.held_words else (vectors + 1) * dot.words)
            + dot.temporaries
        )

    sizes = (
        (p, v)
        for v in range(1, MOST_VECTORS + 1)
        for p in range(dot.pixels, MOST_PIXELS + 1, dot.pixels)
    )
    return [size for size in sizes if registers(*size) <= target.vector_registers]


def k_block_cost(dot: Dot, pixels: int, vectors: int, k_blocks: float = math.inf) -> float:
    """The cost of one K block of a register tile, for each vector of accumulators.

    Loading weights costs more than loading activations, which are in a nearer cache.
    """
    if dot.paired:
        return 1 + 1 / vectors / 4 + 1 / pixels
    if k_blocks <= _UNROLLED_K_BLOCKS and not dot.held_words:
        # Successive tiles overlap, which hides latency, and LLVM spills the activations of many.
        return 1 + 1 / vectors / 4 + (pixels > 4) / 2
    if (
        k_blocks <= dot.held_words // dot.words
        and pixels * vectors * dot.registers > _UNLOOPED_ACCUMULATORS
    ):
        return 1.5
    products = max(pixels * vectors, _LATENCY / dot.registers, pixels + vectors)
    products += dot.shuffles * pixels / 2
    return (products + 0.25 * pixels + 0.75 * vectors + 0.5) / (pixels * vectors)


@cache
def tilings(
    geometry: Geometry, dot: Dot, staged: bool, target: Target, threads: int, spare: int = 0
) -> Space[Tiling]:
    """The tilings for fixed sizes, ranked by padding, balance and traffic.

    Each block computes `spare` channels more than it stores.
    """
    k_blocks = k_blocks_of(geometry, dot)
    model = ContractionCostModel(geometry, dot, k_blocks, staged, target, threads, spare)
    free = {
        "pixels": range(dot.pixels, MOST_PIXELS + 1, dot.pixels),
        "vectors": range(1, MOST_VECTORS + 1),
        "block": divisors(geometry.group_outputs),
        "rows": divisors(geometry.rows),
        "banded": BOTH,
        "blocks_outermost": BOTH,
        "threaded": BOTH if threads > 1 else (),
        "unroll": [n for n in (1, 2, 4) if k_blocks % n == 0 and not dot.held_words],
        "prefetched": BOTH,
    }
    ranked = [replace(each, prefetched=model.prefetches(each)) for each in by_cost(model.options())]
    return Space(ranked, free, lambda t: t.banded or t.rows == geometry.rows)


@dataclass(frozen=True)
class ContractionCostModel:
    geometry: Geometry
    dot: Dot
    k_blocks: int
    staged: bool
    target: Target
    threads: int
    spare: int = 0

    @property
    def weight_bytes(self) -> int:
        return self.dot.word_bytes * self.k_blocks * self.geometry.outputs

    @property
    def row_bytes(self) -> int:
        return self.geometry.width * self.geometry.inputs * self.dot.bits // 8

    @property
    def unroll(self) -> int:
        """The unroll factor. It pays to save the reduction loop's own instructions."""
        if self.dot.held_words or self.dot.pixels > 1:
            return 1
        if self.dot.temporaries:
            return math.gcd(self.k_blocks, 2) if self.k_blocks > _UNROLLED_K_BLOCKS else 1
        return math.gcd(self.k_blocks, 4) if self.k_blocks >= _LONG_K_BLOCKS else 1

    def prefetches(self, tiling: Tiling) -> bool:
        """Whether the weights are likely to be cold, and are used long enough to hide the wait."""
        tiles = math.ceil(tiling.rows * self.geometry.columns / tiling.pixels)
        block_bytes = self.weight_bytes * tiling.block // self.geometry.outputs
        is_large = self.weight_bytes > self.target.l2_bytes / 16
        fits = block_bytes <= self.target.l2_bytes / 3
        return tiling.blocks_outermost and is_large and fits and 1 < tiles <= _MOST_COLD_TILES

    def fetch(self, size: float) -> float:
        """The cost of bringing that many bytes from beyond a core's own caches."""
        return size / self.target.vector_bytes * 4

    def options(self) -> Iterator[tuple[float, Tiling]]:
        geometry, all_rows = self.geometry, divisors(self.geometry.rows)
        for pixels, vectors in register_tiles(self.dot, self.target):
            pixel_cost, block = self.best_block(pixels, vectors)
            for rows in all_rows:
                evenly_spaced = rows if geometry.columns == 1 else geometry.columns
                # In a band of one row only the last tile can be uneven, which costs little.
                uneven = rows > 1 and evenly_spaced % pixels > 0
                if pixels <= MOST_ADDRESSES or not uneven:
                    cost = pixel_cost + uneven * (
                        _CLAMPING if geometry.columns == 1 else _ADDRESSING
                    )
                    yield from self.ways_to_thread(pixels, vectors, block, rows, cost)

    def best_block(self, pixels: int, vectors: int) -> tuple[float, int]:
        """The cost of one pixel with this register tile, and the block that gives it."""
        blocks = divisors(self.geometry.group_outputs)
        return min((self.pixel_cost(pixels, vectors, block), block) for block in blocks)

    def pixel_cost(self, pixels: int, vectors: int, block: int) -> float:
        accumulating = (
            self.k_blocks * k_block_cost(self.dot, pixels, vectors, self.k_blocks) + 1 + 4 / pixels
        )
        pixel_bytes = self.geometry.inputs * self.dot.bits // 8
        few_sets = not self.dot.paired or pixel_bytes % _ALIASING_BYTES == 0
        if self.geometry.inputs >= _ALIASING_INPUTS and few_sets:
            evicting = 0.4 + 0.5 * self.k_blocks / (pixels * vectors)
            accumulating += evicting * max(0, pixels - _CACHE_WAYS)
        panel, outputs = vectors * self.dot.lanes, self.geometry.outputs
        spilling = self.spilling(pixels, vectors, block) * outputs // block
        if self.spare and not block % panel:
            spilling += outputs // block * vectors * self.dot.registers * accumulating
        return block_cost(outputs, block, panel, accumulating, self.target) + spilling

    def spilling(self, pixels: int, vectors: int, block: int) -> float:
        """The cost, for a pixel of a block, of what LLVM spills from one panel to the next.

        It spills the accumulators and, if the reduction is unrolled, the activations. Where a dot
        product takes several instructions, those hide the stores.
        """
        if block <= vectors * self.dot.lanes:
            return 0
        if self.dot.held_words:
            return _THROUGH_MEMORY * block / (self.target.vector_bytes // 4)
        if self.dot.temporaries:
            return 0
        acc = _WAITING * block / self.dot.lanes * max(0, pixels * vectors - _WAITING_ACCUMULATORS)
        room = self.target.vector_registers - (pixels + 1) * vectors
        words = max(0, self.k_blocks - room / pixels) if self.k_blocks <= _UNROLLED_K_BLOCKS else 0
        return acc + words * self.target.vector_bytes / _STORED_BYTES

    def ways_to_thread(
        self, pixels: int, vectors: int, block: int, rows: int, pixel_cost: float
    ) -> Iterator[tuple[float, Tiling]]:
        """The tilings in which threads take bands or, where a band is a whole image, its tiles."""
        geometry, target, threads = self.geometry, self.target, self.threads
        bands = geometry.images * geometry.rows // rows
        band_bytes = staged_rows(geometry, rows) * self.row_bytes
        tiles = bands * math.ceil(rows * geometry.columns / pixels)
        work, weights = tiles * pixels * pixel_cost, self.fetch(self.weight_bytes)
        copying = self.staged * self.fetch(bands * band_bytes) / 2
        crowding = 1 + 0.02 * math.log2(max(1, band_bytes / target.l1_bytes))
        tiling = partial(
            Tiling, pixels, vectors, block, rows, threaded=work > PARALLEL_COST, unroll=self.unroll
        )

        rereading = (bands - 1) * weights * (1 if self.weight_bytes > target.l2_bytes / 2 else 0.1)
        cost = (work + copying + rereading) * crowding * imbalance(bands, threads)
        if geometry.window.taps == 1 and self.weight_bytes < target.l1_bytes / 2:
            cost += work / bands / 8  # depth-first tiling repeats a band where threads meet
        yield cost + (threads - 1) * weights, tiling(True, self.weight_bytes > target.l1_bytes)

        if rows == geometry.rows:
            cost = (work + copying) * crowding
            tasks, panels = tiles * geometry.outputs // block, block / vectors / self.dot.lanes
            by_panels = tasks == 1 and work > PARALLEL_COST
            cost *= imbalance(math.ceil(panels) if by_panels else tasks, threads)
            cost += self.staged * (PARALLEL_COST / 4 + copying)
            # The threads share out the larger operand, and each of them fetches the other whole.
            by_blocks = self.weight_bytes > geometry.height * self.row_bytes
            whole = self.fetch(bands * band_bytes) if by_blocks else weights
            yield cost + (threads - 1) * whole, tiling(False, by_blocks)
