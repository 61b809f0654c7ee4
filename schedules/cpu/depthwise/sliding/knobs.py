"""The sliding window's knobs and their defaults."""

import math
from dataclasses import dataclass

from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.knobs import BOTH, Space
from qcompile.schedules.core.problem import Geometry, Problem
from qcompile.schedules.cpu.depthwise.sliding.layout import Sweep, bands_of
from qcompile.targets import Target

_MOST_PHASES = 4
_TASKS_PER_THREAD = 4
# The fewest multiply-adds that are threaded, in vectors. It is low, since a layer that runs on one
# thread between threaded layers moves its data between cores twice.
_PARALLEL_WORK = 2000
_LINE_BYTES = 64


@dataclass(frozen=True)
class SlidingKnobs:
    block: int  # channels that slide along a band together
    phases: int  # output rows of a band
    slices: int  # tasks that share a band's channels
    threaded: bool


def is_faster(problem: Problem, target: Target) -> bool:
    """Whether sliding beats a staged copy, which costs least where a store is wide and cheap."""
    return problem.is_float or target.architecture != "x86_64"


def sliding_space(
    geometry: Geometry, dot: Dot, target: Target, threads: int
) -> Space[SlidingKnobs]:
    blocks = [n * dot.lanes for n in (1, 2, 4) if n * dot.lanes <= geometry.outputs]
    narrow = dot.registers > 1 or dot.x_type == "float32"
    block = blocks[0] if narrow else blocks[:2][-1]
    rows = math.ceil(geometry.rows / geometry.window.dilation[0])
    heights = range(1, min(rows, _MOST_PHASES) + 1)
    # A float tile with more rows has too few columns to share its loads.
    likely = heights[:2] if dot.x_type == "float32" else heights
    phases = min(likely, key=lambda n: _cost(Sweep(geometry.window, dot, block, n, target)))
    vectors = geometry.images * geometry.rows * geometry.columns * geometry.outputs / dot.lanes
    threaded = vectors * geometry.window.taps / dot.depth > _PARALLEL_WORK
    most = max(1, geometry.outputs // _LINE_BYTES)
    tasks = _TASKS_PER_THREAD * threads if threaded and threads > 1 else 1
    slices = min(most, math.ceil(tasks / geometry.images / bands_of(geometry, phases)))
    free = {
        "block": blocks,
        "phases": heights,
        "slices": range(1, most + 1),
        "threaded": BOTH if threads > 1 else (),
    }
    return Space([SlidingKnobs(block, phases, slices, threaded)], free)


def _cost(sweep: Sweep) -> float:
    """The instructions for one output, of which a load counts as half."""
    size, stride = sweep.window.size[1], sweep.window.strides[1]
    products = size * sum(len(sweep.weight_rows(phase)) for phase in range(sweep.phases))
    positions = stride if sweep.carries_words else stride + (size - stride) / sweep.columns
    words = sweep.word_rows * positions * (0.5, 2, 2, 3)[sweep.dot.depth - 1]
    weights = 0 if sweep.holds_weights else products / sweep.columns / 2
    return (products + words + weights) / sweep.phases
