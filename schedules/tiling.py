"""The contraction template's knobs, and the rule that sets them from a target's profile.

Costs are in issues of the dot-product instruction.
"""

import math
from dataclasses import dataclass
from functools import cache

from qcompile.schedules.dot import Dot
from qcompile.schedules.loops import divisors, round_up
from qcompile.schedules.problem import Geometry
from qcompile.schedules.staging import staged_rows
from qcompile.targets import Target

# Sums in flight that hide the instruction's latency.
_LATENCY = 10
# Sums of so few steps are unrolled whole.
_UNROLLED_STEPS = 8
# Registers for weights that are used once, so that a load can run ahead of its use.
_PASSING = 2
# Pixels whose addresses fit the general registers, where they are not evenly spaced.
_ADDRESSES = 8
# Below this, waking a second thread costs more than it saves.
PARALLEL_COST = 8192


@dataclass(frozen=True)
class Tiling:
    pixels: int  # of a register tile
    vectors: int  # of a register tile
    block: int  # output channels that are finished together; divides those of a group
    rows: int  # of a band; divides those of the output
    banded: bool  # whether threads take bands, rather than tiles
    blocks_outermost: bool
    threaded: bool


def imbalance(tasks: int, threads: int) -> float:
    """How much longer the busiest thread works than the average one."""
    return round_up(tasks, threads) / tasks


def block_cost(outputs: int, block: int, panel: int, vector_cost: float, target: Target) -> float:
    """One pixel's cost, where a vector of sums costs `vector_cost`."""
    lanes = target.vector_bytes // 4
    finishing = 3 * math.ceil(block / lanes) + 3 * math.ceil(block / target.vector_bytes) + 2
    # A tile's sums should stay in the nearest cache, and leave most of it to the operands.
    spill = 1 + 0.02 * math.log2(max(1, block / max(panel, target.vector_bytes)))
    return outputs // block * (round_up(block, panel) / lanes * vector_cost + finishing) * spill


def register_tiles(dot: Dot, target: Target) -> list[tuple[int, int]]:
    """The pixels and vectors of each tile whose sums and operands fit the registers."""

    def registers(pixels: int, vectors: int) -> int:
        sums = pixels * vectors * dot.registers
        # Where every pixel's activations are held, the weights pass through instead.
        held = pixels + dot.shuffles * pixels // dot.pixels
        return sums + (held + _PASSING if dot.held_words else vectors + 1) + dot.temporaries

    sizes = ((p, v) for v in range(1, 9) for p in range(dot.pixels, 17, dot.pixels))
    return [size for size in sizes if registers(*size) <= target.vector_registers]


def step_cost(dot: Dot, pixels: int, vectors: int, steps: float = math.inf) -> float:
    """Of one step of a register tile, for each of its sums. Weights come from further away."""
    if steps <= _UNROLLED_STEPS and not dot.held_words:
        # Successive tiles overlap, which hides latency, and LLVM spills the activations of many.
        return 1 + 1 / vectors / 4 + (pixels > 4) / 2
    products = max(pixels * vectors, _LATENCY / dot.registers, pixels + vectors)
    products += dot.shuffles * pixels / 2
    return (products + 0.25 * pixels + 0.75 * vectors + 0.5) / (pixels * vectors)


@cache
def default_tiling(
    geometry: Geometry, dot: Dot, steps: int, staged: bool, target: Target, threads: int
) -> Tiling:
    """The cheapest tiling for sums of `steps` words, by a model of padding, balance and traffic."""
    weight_bytes = dot.word_bytes * steps * geometry.outputs
    row_bytes = geometry.width * geometry.inputs * dot.bits // 8
    blocks = divisors(geometry.group_outputs)
    # Whichever operand the threads do not share out, each of them fetches whole.
    shares_weights = weight_bytes > geometry.height * row_bytes
    best: tuple[float, Tiling] | None = None
    for pixels, vectors in register_tiles(dot, target):
        vector_cost, panel = (
            steps * step_cost(dot, pixels, vectors, steps) + 1 + 4 / pixels,
            vectors * dot.lanes,
        )
        pixel_cost, block = min(
            (block_cost(geometry.outputs, block, panel, vector_cost, target), block)
            for block in blocks
        )
        for rows in divisors(geometry.rows):
            in_band, bands = rows * geometry.columns, geometry.images * geometry.rows // rows
            evenly_spaced = (in_band if geometry.columns == 1 else geometry.columns) % pixels == 0
            if pixels > _ADDRESSES and not evenly_spaced:
                continue
            tiles, band_bytes = math.ceil(in_band / pixels), staged_rows(geometry, rows) * row_bytes
            work = bands * tiles * pixels * pixel_cost
            copying = staged * bands * band_bytes / target.vector_bytes * 2
            fetching = weight_bytes / target.vector_bytes * 4
            refetching = (bands - 1) * fetching * (1 if weight_bytes > target.l2_bytes / 2 else 0.1)
            crowding = 1 + 0.02 * math.log2(max(1, band_bytes / target.l1_bytes))
            options = [((work + copying + refetching) * crowding * imbalance(bands, threads), True)]
            if rows == geometry.rows:
                tasks = bands * tiles * geometry.outputs // block
                barrier = staged * (PARALLEL_COST / 4 + copying)
                options.append(
                    ((work + copying) * crowding * imbalance(tasks, threads) + barrier, False)
                )
            for cost, banded in options:
                if banded or not shares_weights:
                    cost += (threads - 1) * fetching
                else:
                    cost += (threads - 1) * bands * band_bytes / target.vector_bytes * 4
                if best is None or cost < best[0]:
                    outermost = weight_bytes > target.l1_bytes if banded else shares_weights
                    threaded = work > PARALLEL_COST
                    best = cost, Tiling(pixels, vectors, block, rows, banded, outermost, threaded)
    assert best is not None
    return best[1]
