"""The sliding window's knobs and their defaults."""

import math
from dataclasses import dataclass

import numpy as np

from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.knobs import BOTH, Space
from qcompile.schedules.core.problem import Problem
from qcompile.schedules.cpu.depthwise.sliding.layout import WindowSweep, bands_of
from qcompile.targets import Target

_MOST_PHASES = 4
_TASKS_PER_THREAD = 4
# The fewest multiply-adds that are threaded, in vectors. It is low, since a layer that runs on one
# thread between threaded layers moves its data between cores twice.
_PARALLEL_WORK = 1000
_SHORTEST_SPAN = 16  # columns; each span loads its weights and first words again
_LINE_BYTES, _PAGE_BYTES = 64, 4096
_USABLE_CACHE = 0.75


@dataclass(frozen=True)
class SlidingKnobs:
    block: int  # channels that slide along a band together
    phases: int  # output rows of a band
    spans: int  # tasks that share a band's columns
    slices: int  # tasks that share a band's channels
    threaded: bool


def is_faster(problem: Problem, target: Target) -> bool:
    """Whether sliding beats a staged copy. On x86, integers need their weights in registers."""
    if problem.is_float or target.architecture != "x86_64":
        return True
    return target.vector_registers > 16 and max(problem.geometry.window.size) <= 3


def sliding_space(
    problem: Problem, dot: Dot, target: Target, threads: int, *, whole_rows: bool
) -> Space[SlidingKnobs]:
    """With `whole_rows`, a band is one span."""
    geometry = problem.geometry
    blocks = [n * dot.lanes for n in (1, 2, 4) if n * dot.lanes <= geometry.outputs]
    block = blocks[0] if dot.registers > 1 or problem.is_float else blocks[:2][-1]
    rows = math.ceil(geometry.rows / geometry.window.dilation[0])
    heights = range(1, min(rows, _MOST_PHASES) + 1)
    first, *taller = (WindowSweep(geometry.window, dot, block, n, target) for n in heights)
    if dot.depth == 1:
        # A taller tile has too few columns to share its loads. On ARM, whose instructions take no
        # operand from memory, it also spills unless the words are carried.
        taller = [x for x in taller[:1] if x.carries_words or target.architecture == "x86_64"]
    sweep = min([first, *taller], key=_cost)

    vectors = geometry.images * geometry.rows * geometry.columns * geometry.outputs / dot.lanes
    threaded = vectors * geometry.window.taps / dot.depth > _PARALLEL_WORK
    tasks = _TASKS_PER_THREAD * threads if threaded and threads > 1 else 1
    per_band = math.ceil(tasks / geometry.images / bands_of(geometry, sweep.phases))
    most_slices = max(1, geometry.outputs // _LINE_BYTES)
    most_spans = 1 if whole_rows else max(1, geometry.columns // _SHORTEST_SPAN)
    slices = min(most_slices, per_band)
    spans = min(most_spans, math.ceil(max(per_band / slices, _caches_filled(problem, sweep))))
    free = {
        "block": blocks,
        "phases": heights,
        "spans": range(1, most_spans + 1),
        "slices": range(1, most_slices + 1),
        "threaded": BOTH if threads > 1 else (),
    }
    return Space([SlidingKnobs(block, sweep.phases, spans, slices, threaded)], free)


def _caches_filled(problem: Problem, sweep: WindowSweep) -> float:
    """How often a band fills the L1 cache with lines that the next block of channels needs too."""
    geometry, size = problem.geometry, np.dtype(problem.x_type).itemsize
    pixel = geometry.outputs * size
    whole_lines = math.gcd(sweep.block * size, pixel) % _LINE_BYTES == 0
    if whole_lines or geometry.outputs == sweep.block:
        return 0
    # Pixels that lie a power of two apart crowd into few of the cache's sets.
    taken = max(min(pixel, _LINE_BYTES), math.gcd(pixel, _PAGE_BYTES))
    pixels = sweep.input_rows * geometry.width + sweep.phases * geometry.columns
    return pixels * taken / (_USABLE_CACHE * sweep.target.l1_bytes)


def _cost(sweep: WindowSweep) -> float:
    """The instructions for one output, of which a load counts as half."""
    size, stride = sweep.window.size[1], sweep.window.strides[1]
    products = size * sum(len(sweep.weight_rows(phase)) for phase in range(sweep.phases))
    positions = stride if sweep.carries_words else stride + (size - stride) / sweep.columns
    words = sweep.word_rows * positions * (0.5, 2, 2, 3)[sweep.dot.depth - 1]
    weights = 0 if sweep.holds_weights else products / sweep.columns / 2
    return (products + words + weights) / sweep.phases
