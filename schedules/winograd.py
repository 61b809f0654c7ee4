"""Exact 3x3 convolution by Winograd's F(2x2, 3x3), for CPUs whose best product is of int16.

    4 Y = A' [(G g G') * (B' d B)] A

gives a 2x2 tile of sums from 16 products for each channel, in place of 36. G is twice Lavin and
Gray's (arXiv:1509.09308), which makes every step an integer one. So the sums are the direct
method's, as long as four times any of them fits int32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import add

from tvm import ir, s_tir, te, tirx

from qcompile.ops.registry import compute
from qcompile.schedules import epilogue, generic, register_tile, staging
from qcompile.schedules.dot import Dot
from qcompile.schedules.group import Group
from qcompile.schedules.instructions import dots_for
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.knobs import BOTH, Space, by_cost
from qcompile.schedules.loops import divisors, round_up
from qcompile.schedules.operands import Operands
from qcompile.schedules.packing import Channels, Packed, pack, zero_beyond
from qcompile.schedules.problem import Geometry, problem_of
from qcompile.schedules.strips import vectorize
from qcompile.schedules.tiling import (
    MOST_PIXELS,
    MOST_VECTORS,
    PARALLEL_COST,
    imbalance,
    register_tiles,
    step_cost,
)
from qcompile.targets import Target

Matrix = Sequence[Sequence[int]]

_B: Matrix = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
_G: Matrix = (2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)
_A: Matrix = (1, 1, 1, 0), (0, 1, -1, -1)

# With fewer channels on either side, the transforms cost what the products save.
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class Knobs:
    tiles: int  # of a register tile
    vectors: int  # of a register tile
    block: int  # output channels that are finished together
    rows: int  # of a band; divides those of the output
    banded: bool  # whether threads take bands, rather than blocks
    threaded: bool


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None or problem.geometry.window.size != (3, 3):
        return Declined()
    geometry, dot = problem.geometry, dots_for(program.target, problem.x_type)[0]
    if dot.x_type != "int16":
        return Declined("the direct method has a faster instruction")
    if max(*geometry.window.strides, *geometry.window.dilation, geometry.groups) > 1:
        return Declined("it has strides, dilation or groups")
    if min(geometry.inputs, geometry.outputs) < _FEWEST_CHANNELS or geometry.outputs % dot.lanes:
        return Declined("its channels are too few, or fill no whole vectors")
    if min(geometry.rows, geometry.columns) < 4 or len(group.results) > 1:
        return Declined("it is too small, or has several results")
    if 4 * geometry.terms * 255 * max(map(abs, problem.weight_range)) >= 2**31:
        return Declined("its sums could overflow")
    operands = Operands(problem, dot)
    knobs = program.choose(_space(geometry, dot, program.target, program.threads))
    channels = Channels(geometry.outputs, knobs.block, knobs.vectors * dot.lanes)
    packed = _pack(group, program, operands, channels)
    kernel = group.kernel(program, "winograd")
    outputs = _declare(group, kernel, operands, knobs, channels, packed)
    schedule = partial(_schedule, program.target, dot, knobs)
    return Lowered(kernel.call(outputs, schedule, (knobs, dot)), f"Winograd {dot.name}")


def _space(geometry: Geometry, dot: Dot, target: Target, threads: int) -> Space[Knobs]:
    """Ranked by the costs of `tiling`, for each product of one output vector."""
    options = []
    for (tiles, vectors), rows in product(register_tiles(dot, target), divisors(geometry.rows)):
        in_band = math.ceil(rows / 2) * math.ceil(geometry.columns / 2)
        panel, bands = vectors * dot.lanes, geometry.images * geometry.rows // rows
        if geometry.outputs % panel or tiles > in_band:
            continue
        sizes = (size for size in divisors(geometry.outputs) if size % panel == 0)
        block = max(size for size in sizes if size <= max(panel, target.vector_bytes))
        padded = round_up(in_band, tiles)
        weights_stay = 32 * geometry.inputs * geometry.outputs <= target.l2_bytes / 2
        cost = bands * (padded * step_cost(dot, tiles, vectors) + (0.5 if weights_stay else 3))
        cost *= 1 + 0.03 * math.log2(max(1, 64 * padded * block / target.l1_bytes))
        threaded = cost * 2 * geometry.inputs * geometry.outputs > PARALLEL_COST * dot.lanes
        shared = 1.08 * imbalance(bands * geometry.outputs // block, threads)
        for banded, factor in (True, imbalance(bands, threads)), (False, shared):
            options.append((cost * factor, Knobs(tiles, vectors, block, rows, banded, threaded)))
    free = {
        "tiles": range(1, MOST_PIXELS + 1),
        "vectors": range(1, MOST_VECTORS + 1),
        "block": [size for size in divisors(geometry.outputs) if size % dot.lanes == 0],
        "rows": divisors(geometry.rows),
        "banded": BOTH,
        "threaded": BOTH,
    }

    def allows(knobs: Knobs) -> bool:
        in_band = math.ceil(knobs.rows / 2) * math.ceil(geometry.columns / 2)
        return knobs.block % (knobs.vectors * dot.lanes) == 0 and knobs.tiles <= in_band

    return Space(by_cost(options), free, allows)


def _transform(
    matrix: Matrix, i: ir.Expr, j: ir.Expr, read: Callable[[int, int], ir.Expr]
) -> ir.Expr:
    """Element (i, j) of M x M'. The choice among them vanishes where i and j are unrolled."""

    def combine(row: Sequence[int], value: Callable[[int], ir.Expr]) -> ir.Expr:
        def total(sign: int) -> list[ir.Expr]:
            return [value(k) for k, factor in enumerate(row) for _ in range(sign * factor)]

        return reduce(lambda a, b: a - b, total(-1), reduce(add, total(1)))

    def choose(index: ir.Expr, value: Callable[[Sequence[int]], ir.Expr]) -> ir.Expr:
        chosen = value(matrix[0])
        for n in range(1, len(matrix)):
            chosen = te.if_then_else(index == n, value(matrix[n]), chosen)
        return chosen

    def element(left: Sequence[int], right: Sequence[int]) -> ir.Expr:
        return combine(right, lambda column: combine(left, lambda row: read(row, column)))

    return choose(i, lambda left: choose(j, lambda right: element(left, right)))


def _pack(group: Group, program: Program, operands: Operands, channels: Channels) -> Packed:
    inputs, depth = operands.problem.geometry.inputs, operands.dot.depth

    def factor(row: ir.Expr, tap: int) -> ir.Expr:
        chosen = tirx.const(_G[0][tap], "int32")
        for n in range(1, len(_G)):
            chosen = tirx.Select(row == n, _G[n][tap], chosen)
        return chosen

    def term(
        kernel: Kernel, _: ir.Expr, output: ir.Expr, step: Sequence[ir.Expr], k: int
    ) -> ir.Expr:
        i, j, c = step[0], step[1], step[2] * depth + k
        terms = (
            factor(i, r) * factor(j, s) * operands.centered_weight(kernel, 0, output, r, s, c)
            for r, s in product(range(3), repeat=2)
        )
        return zero_beyond(c, inputs, reduce(add, terms))

    steps = 4, 4, math.ceil(inputs / depth)
    return pack(group, program, operands, channels, steps, term, with_sums=False)


def _declare(
    group: Group,
    kernel: Kernel,
    operands: Operands,
    knobs: Knobs,
    channels: Channels,
    packed: Packed,
) -> list[te.Tensor]:
    dot, geometry = operands.dot, operands.problem.geometry
    per_image, inputs = geometry.rows // knobs.rows, round_up(geometry.inputs, dot.depth)
    bands = geometry.images * per_image
    down, across = math.ceil(knobs.rows / 2), math.ceil(geometry.columns / 2)
    tiles, length = down * across, (2 * across + 1) * geometry.inputs + inputs
    staged = staging.stage(kernel, operands, knobs.rows, length, "uint8", extra_rows=knobs.rows % 2)

    def spread(band: ir.Expr, i: ir.Expr, j: ir.Expr, tile: ir.Expr, c: ir.Expr) -> ir.Expr:
        def read(r: int, s: int) -> ir.Expr:
            column = tile % across * 2 + s
            return staged(band, tile // across * 2 + r, column * geometry.inputs + c).astype(
                "int16"
            )

        # Only one element's factors do not add up to zero, so only it sees the zero point.
        zero = (operands.x_zero(kernel).astype("int32") * 4).astype("int16")
        zero = te.if_then_else(tirx.all(i == 1, j == 1), zero, tirx.const(0, "int16"))
        return _transform(_B, i, j, read) - zero

    spreads = compute((bands, 4, 4, tiles, inputs), spread, "spreads")

    def operand(*index: ir.Expr) -> ir.Expr:
        band, i, j, run, row, c = index
        return spreads(band, i, j, te.min(run * knobs.tiles + row, tiles - 1), c)

    runs = math.ceil(tiles / knobs.tiles)
    codes = register_tile.held(dot, (bands, 4, 4, runs, knobs.tiles, inputs), operand)

    def dots(*index: ir.Expr) -> ir.Expr:
        band, block, i, j, panel, run, row, lane = index
        step, k = axes = [te.reduce_axis((0, n)) for n in (inputs // dot.depth, dot.depth)]
        x = codes(band, i, j, run, row, step * dot.depth + k).astype("int32")
        word = kernel.read(packed.words)(0, block, panel, i, j, step, lane)
        return te.sum(x * dot.part(word, k, dot.w_type), axes)

    shape = bands, channels.blocks, 4, 4, channels.panels, runs, knobs.tiles, channels.panel
    raw = compute(shape, dots, "dots")
    products = compute(shape, lambda *index: raw(*index), "products")

    def gathered(*index: ir.Expr) -> ir.Expr:
        band, block, tile, a, b, c = index
        place = c // channels.panel, tile // knobs.tiles, tile % knobs.tiles, c % channels.panel
        # Unsigned, because the steps may wrap although their result does not.
        total = _transform(
            _A, a, b, lambda i, j: products(band, block, i, j, *place).astype("uint32")
        )
        return total.astype("int32") >> 2

    sums = compute((bands, channels.blocks, tiles, 2, 2, channels.block), gathered, "sums")
    return group.finish(
        kernel,
        (bands, knobs.rows, geometry.columns, channels.blocks, channels.block),
        lambda band, row, column, block, c: sums(
            band, block, row // 2 * across + column // 2, row % 2, column % 2, c
        ),
        partial(epilogue.index_in_band, geometry, knobs.rows, channels),
    )


def _schedule(target: Target, dot: Dot, knobs: Knobs, sch: s_tir.Schedule) -> None:
    names = "spreads", "dots", "products", "sums", "result0"
    spreads, dots, products, sums, result = map(sch.get_sblock, names)
    band, row, column, block, channel = sch.get_loops(result)
    sch.reorder(block, row, column)
    vectorize(sch, channel, generic.lanes_of(sch, result, target))

    sch.compute_at(sums, block, preserve_unit_loops=True)
    a, b, channel = sch.get_loops(sums)[-3:]
    vector, lane = sch.split(channel, [None, dot.lanes])
    sch.reorder(vector, a, b)
    epilogue.unroll_tile(sch, [a, b, lane], dot.lanes)

    sch.compute_at(products, block, preserve_unit_loops=True)
    run, *stored = sch.get_loops(products)[-3:]
    sch.compute_at(dots, run, preserve_unit_loops=True)
    epilogue.unroll_tile(sch, stored, dot.lanes)

    row, position, step, _ = sch.get_loops(dots)[-4:]
    sch.reorder(step, row, position)
    register_tile.hold(sch, dot)

    if knobs.banded:
        sch.compute_at(spreads, band, preserve_unit_loops=True)
    *_, i, j, tile, channel = loops = sch.get_loops(spreads)
    sch.reorder(tile, channel, i, j)
    if not knobs.banded:
        generic.parallelize(sch, [loops[0], tile, channel, i, j], 2, target)
    sch.unroll(i)
    sch.unroll(j)
    vectorize(sch, channel, target.vector_bytes // 2)
    staging.schedule(sch, band if knobs.banded else None, target)
    # Sixteen streams a power of two apart would share one set of the cache.
    for stage, axis in (spreads, 2), (products, 3):
        sch.storage_align(stage, 0, axis, factor=64, offset=32)

    if knobs.threaded:
        sch.parallel(band if knobs.banded else sch.fuse(band, block))
    register_tile.schedule(sch, dot, 1)
