"""The template for convolutions in which each output channel sees one input channel.

There is no channel to sum over, so a word holds the taps of one column of the window. Adjacent
outputs share those words, which are built in registers from a padded band of the input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tvm import ir, s_tir, te

from qcompile.ops.registry import compute
from qcompile.schedules import epilogue, staging
from qcompile.schedules.dot import Dot, lanewise_intrinsic
from qcompile.schedules.group import Group
from qcompile.schedules.instructions import dots_for
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.knobs import BOTH, Space
from qcompile.schedules.loops import divisors, extent_of, round_up
from qcompile.schedules.operands import Operands
from qcompile.schedules.packing import Channels, Packed, pack, zero_beyond
from qcompile.schedules.problem import Geometry, problem_of
from qcompile.schedules.tiling import PARALLEL_COST, block_cost, imbalance
from qcompile.targets import Target

_MOST_COLUMNS = 8
# Vectors of registers that the sums leave to weights and activations.
_OPERANDS = 6
# Windows with more words than this keep a loop, which bounds the code's size.
_UNROLLED_WORDS = 16


@dataclass(frozen=True)
class Knobs:
    columns: int  # of a register tile, which is one vector wide
    block: int  # channels that are finished together; divides their number
    rows: int  # of a band; divides those of the output
    threaded: bool
    unrolled: bool  # whether the loop down the window is


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None or not problem.geometry.is_depthwise:
        return Declined()
    dots = dots_for(program.target, problem.x_type)
    candidates = (Operands(problem, dot) for dot in dots if not dot.shuffles)
    operands = next((each for each in candidates if each.centers_weights), None)
    if operands is None:
        return Declined("no instruction of the target takes its centered weights")
    geometry, dot = problem.geometry, operands.dot
    knobs = program.choose(_space(geometry, dot, program.target, program.threads))
    channels = Channels(geometry.outputs, knobs.block, dot.lanes)

    def term(
        kernel: Kernel, _: ir.Expr, output: ir.Expr, step: Sequence[ir.Expr], k: int
    ) -> ir.Expr:
        row = step[0] * dot.depth + k
        weight = operands.weight(kernel, 0, output, row, step[1], 0)
        return zero_beyond(row, geometry.window.size[0], weight)

    packed = pack(group, program, operands, channels, _steps(geometry, dot), term)
    kernel = group.kernel(program, "depthwise")
    outputs = _declare(group, kernel, operands, knobs, channels, packed)
    schedule = partial(_schedule, program.target, dot, knobs, len(outputs))
    return Lowered(kernel.call(outputs, schedule, (knobs, dot)), f"depthwise {dot.name}")


def _steps(geometry: Geometry, dot: Dot) -> tuple[int, int]:
    height, width = geometry.window.size
    return math.ceil(height / dot.depth), width


def _space(geometry: Geometry, dot: Dot, target: Target, threads: int) -> Space[Knobs]:
    window, words = geometry.window, math.prod(_steps(geometry, dot))

    def row_cost(columns: int) -> float:
        tile = columns * (words + 4) + window.reach(1, columns) * window.size[0] + 8
        return math.ceil(geometry.columns / columns) * tile

    def band_cost(rows: int) -> float:
        staged = staging.staged_rows(geometry, rows)
        crowded = staged * geometry.width * geometry.outputs > target.l1_bytes
        copying = staged / rows * geometry.width * (1.0 if crowded else 0.5)
        bands = geometry.images * geometry.rows // rows
        return (row_cost(columns) + copying) * imbalance(bands, threads)

    fitting = max(1, target.vector_registers // dot.registers - _OPERANDS)
    columns = min(range(1, min(fitting, _MOST_COLUMNS) + 1), key=row_cost)
    block = min(
        divisors(geometry.outputs),
        key=lambda size: block_cost(geometry.outputs, size, dot.lanes, 3 * words, target),
    )
    work = geometry.images * geometry.rows * row_cost(columns) * geometry.outputs / dot.lanes
    ranked = [
        Knobs(columns, block, rows, work > PARALLEL_COST, words <= _UNROLLED_WORDS)
        for rows in sorted(divisors(geometry.rows), key=band_cost)
    ]
    free = {
        "columns": range(1, min(geometry.columns, 2 * _MOST_COLUMNS) + 1),
        "block": divisors(geometry.outputs),
        "rows": divisors(geometry.rows),
        "threaded": BOTH,
        "unrolled": BOTH if dot.depth < window.size[0] and words <= 4 * _UNROLLED_WORDS else (),
    }
    return Space(ranked, free)


def _declare(
    group: Group,
    kernel: Kernel,
    operands: Operands,
    knobs: Knobs,
    channels: Channels,
    packed: Packed,
) -> list[te.Tensor]:
    problem, dot = operands.problem, operands.dot
    geometry, window = problem.geometry, problem.geometry.window
    bands = geometry.images * geometry.rows // knobs.rows
    columns, width = round_up(geometry.columns, knobs.columns), channels.panels * dot.lanes
    reach, steps = window.reach(1, columns), _steps(geometry, dot)
    # The lanes that pad a block read on into the next channels, and their sums are dropped.
    length = reach * geometry.outputs + width - channels.block
    # A word of one tap is staged as it is used.
    dtype = dot.x_type if dot.depth == 1 else str(operands.x_zero(kernel).ty)
    staged = staging.stage(
        kernel, operands, knobs.rows, length, dtype, repeat=geometry.group_outputs
    )

    def word(*index: ir.Expr) -> ir.Expr:
        band, row, step, column, block, panel, lane = index
        j = column * geometry.outputs + block * channels.block + panel * dot.lanes + lane

        def code(tap: ir.Expr) -> ir.Expr:
            i = row * staging.row_step(geometry) + tap * window.dilation[0]
            return zero_beyond(tap, window.size[0], staged(band, i, j))

        return dot.word([code(step * dot.depth + k) for k in range(min(dot.depth, window.size[0]))])

    words = compute((bands, knobs.rows, steps[0], reach, *channels.shape), word, "words")

    def dots(*index: ir.Expr) -> ir.Expr:
        band, row, column, block, panel, lane = index
        step, s, k = axes = [te.reduce_axis((0, n)) for n in (*steps, dot.depth)]
        seen = column * window.strides[1] + s * window.dilation[1]
        x = dot.part(words(band, row, step, seen, block, panel, lane), k, dot.x_type)
        w = dot.part(kernel.read(packed.words)(0, block, panel, step, s, lane), k, dot.w_type)
        return te.sum(x * w, axes)

    raw = compute((bands, knobs.rows, columns, *channels.shape), dots, "dots")

    sums = epilogue.store_tiles(raw)

    def total(*index: ir.Expr) -> ir.Expr:
        if problem.is_float:
            return sums(*index)
        return sums(*index) - epilogue.zero_point_term(kernel, operands, packed, 0, 0, *index[-2:])

    return group.finish(
        kernel,
        (bands, knobs.rows, geometry.columns, channels.blocks, channels.block),
        total,
        partial(epilogue.index_in_band, geometry, knobs.rows, channels),
    )


def _schedule(
    target: Target, dot: Dot, knobs: Knobs, result_count: int, sch: s_tir.Schedule
) -> None:
    words, dots, sums = (sch.get_sblock(name) for name in ("words", "dots", "sums"))
    band, row, column, block, panel, lane, step, s, k = sch.get_loops(dots)
    tile, column = sch.split(column, [None, knobs.columns])
    sch.reorder(tile, block, panel, step, s, column, lane, k)
    sch.reverse_compute_at(sums, panel, preserve_unit_loops=True)
    epilogue.attach_results(sch, result_count, block, target)
    narrow = extent_of(sch, s) <= _UNROLLED_WORDS
    sch.compute_at(words, step if narrow else s, preserve_unit_loops=True)
    # A 1-D signal is one band, so there the threads share its tiles.
    banded = extent_of(sch, band) > 1 or extent_of(sch, row) > 1
    staging.schedule(sch, band if banded else None, target)
    if knobs.threaded:
        sch.parallel(band if banded else sch.fuse(band, row, tile))
    epilogue.unroll_tile(sch, sch.get_loops(words)[-4:], dot.lanes)
    epilogue.unroll_tile(sch, sch.get_loops(sums)[-3:], dot.lanes)
    sch.unroll(column)
    sch.vectorize(sch.get_loops(sch.decompose_reduction(dots, step))[-1])
    for loop in [step] * knobs.unrolled + [s] * narrow:
        sch.unroll(loop)
    sch.tensorize(lane, lanewise_intrinsic(dot))
