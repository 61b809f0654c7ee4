"""The template for convolutions and matrix products, on any dot-product instruction.

    for each band of output rows:                          threads
        stage its input
        for each tile of pixels and block of channels:     in either order
            for each panel of the block:
                sum a register tile over all terms
            finish the tile's results

Where one band is the whole image, the threads share its staging and then its tiles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tvm import ir, s_tir, te

from qcompile.ops.registry import compute
from qcompile.schedules import epilogue, register_tile, staging
from qcompile.schedules.group import Group
from qcompile.schedules.instructions import dots_for
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.loops import round_up
from qcompile.schedules.operands import Operands
from qcompile.schedules.packing import Channels, Packed, pack, zero_beyond
from qcompile.schedules.problem import Geometry, problem_of
from qcompile.schedules.tiling import Tiling, tilings
from qcompile.schedules.window_sums import window_sums
from qcompile.targets import Target


@dataclass(frozen=True)
class Runs:
    """A window as runs of terms that are adjacent in the input.

    A whole row of the window is one run where it can be, so few channels still fill the words.
    """

    geometry: Geometry
    depth: int

    @property
    def per_row(self) -> int:
        window = self.geometry.window
        return 1 if self.geometry.groups == 1 and window.dilation[1] == 1 else window.size[1]

    @property
    def length(self) -> int:
        return self.geometry.window.size[1] // self.per_row * self.geometry.group_inputs

    @property
    def steps(self) -> tuple[int, int, int]:
        return self.geometry.window.size[0], self.per_row, math.ceil(self.length / self.depth)

    def start(self, column: ir.Expr | int, group: ir.Expr | int, run: ir.Expr | int) -> ir.Expr:
        """Where a run begins in its padded row."""
        geometry, window = self.geometry, self.geometry.window
        pixel = column * window.strides[1] + run * window.dilation[1]
        return pixel * geometry.inputs + group * geometry.group_inputs

    @property
    def row_length(self) -> int:
        last = self.start(self.geometry.columns - 1, self.geometry.groups - 1, self.per_row - 1)
        return last + round_up(self.length, self.depth)


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None:
        return Declined()
    if not problem.geometry.terms:
        return Declined("its sums have no terms")
    operands = Operands(problem, dots_for(program.target, problem.x_type)[0])
    runs = Runs(problem.geometry, operands.dot.depth)
    space = tilings(
        problem.geometry,
        operands.dot,
        math.prod(runs.steps),
        _needs_staging(operands, runs),
        program.target,
        program.threads,
    )
    tiling = program.choose(space)
    channels = Channels(problem.geometry.outputs, tiling.block, tiling.vectors * operands.dot.lanes)
    start = epilogue.start_of(group, operands)
    packed = _pack(group, program, operands, channels, runs, start.values is None)
    kernel = group.kernel(program, "contraction")
    outputs = _declare(group, kernel, operands, runs, tiling, channels, packed, start)
    staged = _needs_staging(operands, runs)
    schedule = partial(_schedule, program.target, operands, tiling, staged, len(outputs))
    return Lowered(kernel.call(outputs, schedule, (tiling, operands.dot)), operands.dot.name)


def _needs_staging(operands: Operands, runs: Runs) -> bool:
    padded = any(runs.geometry.window.padding) or runs.length % runs.depth
    return bool(padded) or operands.problem.x_type != operands.dot.x_type


def _pack(
    group: Group,
    program: Program,
    operands: Operands,
    channels: Channels,
    runs: Runs,
    with_sums: bool,
) -> Packed:
    inputs = runs.geometry.group_inputs

    def term(
        kernel: Kernel, weights: ir.Expr, output: ir.Expr, step: Sequence[ir.Expr], k: int
    ) -> ir.Expr:
        row, run, position = step[0], step[1], step[2] * runs.depth + k
        tap = row, run + position // inputs, position % inputs
        return zero_beyond(position, runs.length, operands.weight(kernel, weights, output, *tap))

    return pack(group, program, operands, channels, runs.steps, term, with_sums=with_sums)


def _declare(
    group: Group,
    kernel: Kernel,
    operands: Operands,
    runs: Runs,
    tiling: Tiling,
    channels: Channels,
    packed: Packed,
    start: epilogue.Start,
) -> list[te.Tensor]:
    problem, dot, geometry = operands.problem, operands.dot, runs.geometry
    window, per_image = geometry.window, geometry.rows // tiling.rows
    bands, pixels = geometry.images * per_image, tiling.rows * geometry.columns
    padded_pixels = round_up(pixels, tiling.pixels)
    staged = None
    if _needs_staging(operands, runs):
        staged = staging.stage(kernel, operands, tiling.rows, runs.row_length, dot.x_type)

    def within(p: ir.Expr) -> ir.Expr:
        """A last tile that is not full repeats the last pixel."""
        return te.min(p, pixels - 1) if padded_pixels > pixels else p

    def x(band: ir.Expr, p: ir.Expr, conv_group: ir.Expr, *term: ir.Expr) -> ir.Expr:
        tap_row, run, position = term
        row, below = p // geometry.columns, tap_row * window.dilation[0]
        j = runs.start(p % geometry.columns, conv_group, run) + position
        if staged is not None:
            return staged(band, row * staging.row_step(geometry) + below, j)
        row = (band % per_image * tiling.rows + row) * window.strides[0] + below
        return problem.x(kernel, band // per_image, row, j)

    def group_of(block: ir.Expr) -> ir.Expr | int:
        return block // (channels.blocks // geometry.groups) if geometry.groups > 1 else 0

    def operand(*index: ir.Expr) -> ir.Expr:
        band, block, r, s, p, position = index
        return x(band, within(p), group_of(block), r, s, position)

    shape = bands, channels.blocks, *runs.steps[:2], padded_pixels, runs.steps[2] * dot.depth
    codes = register_tile.held(dot, shape, operand)
    firsts = start.laid_out(channels)

    def dots(band: ir.Expr, p: ir.Expr, block: ir.Expr, panel: ir.Expr, lane: ir.Expr) -> ir.Expr:
        r, s, step, k = axes = [te.reduce_axis((0, n)) for n in (*runs.steps, dot.depth)]
        weights = problem.weight_set(band // per_image)
        word = kernel.read(packed.words)(weights, block, panel, r, s, step, lane)
        code = codes(band, block, r, s, p, step * dot.depth + k)
        term = code.astype(dot.sum_type) * dot.part(word, k, dot.w_type)
        first = None if firsts is None else kernel.read(firsts)(block, panel, lane)
        return epilogue.sum_from(first, term, axes)

    raw = compute((bands, padded_pixels, *channels.shape), dots, "dots")
    if not operands.centers_weights:
        of_windows = window_sums(group.kernel(kernel.program, "window_sums"), problem)

    sums = epilogue.store_tiles(raw)

    def total(band: ir.Expr, p: ir.Expr, block: ir.Expr, c: ir.Expr) -> ir.Expr:
        weights, pixel = problem.weight_set(band // per_image), band * pixels + p
        value = sums(band, p, block, c)
        if packed.sums is not None:
            value -= epilogue.zero_point_term(kernel, operands, packed, pixel, weights, block, c)
        if not operands.centers_weights:
            of_window = kernel.read(of_windows, (bands * pixels, geometry.groups))
            w_zero = operands.w_zero(kernel, weights, block * channels.block + c)
            value -= w_zero.astype("int32") * of_window(pixel, group_of(block))
        return value

    return group.finish(
        kernel,
        (bands, pixels, channels.blocks, channels.block),
        total,
        lambda band, p, block, c: epilogue.index_of(
            group, band * pixels + p, block * channels.block + c
        ),
        step=start.step,
    )


def _schedule(
    target: Target,
    operands: Operands,
    tiling: Tiling,
    staged: bool,
    result_count: int,
    sch: s_tir.Schedule,
) -> None:
    dot, dots, sums = operands.dot, sch.get_sblock("dots"), sch.get_sblock("sums")
    band, pixel, block, panel, position, *steps, k = sch.get_loops(dots)
    tile, row = sch.split(pixel, [None, tiling.pixels])
    outer, inner = (block, tile) if tiling.blocks_outermost else (tile, block)
    sch.reorder(outer, inner, panel, *steps, row, position, k)
    register_tile.hold(sch, dot)
    sch.reverse_compute_at(sums, panel, preserve_unit_loops=True)
    epilogue.attach_results(sch, result_count, inner, target)
    if staged:
        staging.schedule(sch, band if tiling.banded else None, target)
    if tiling.threaded:
        sch.parallel(band if tiling.banded else sch.fuse(band, outer, inner))
    epilogue.unroll_tile(sch, sch.get_loops(sums)[-3:], dot.lanes)
    register_tile.schedule(sch, dot, len(steps), tiling.unroll)
