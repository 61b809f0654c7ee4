"""3x3 convolution by Winograd's method, with as few as 1/4 of the products: in int16 or float32.

for each patch of tiles:                       threads
    stage its input, and apply the input transform to each tile
    for each block of channels:
        for each position in a transformed tile:
            accumulate a GEMM of tiles by channels, in register tiles
        for each tile:
            apply the output transform, and run the epilogue

A *patch* is a rectangle of tiles. Where there are few patches, threads also share out the blocks.
Each thread then transforms the patch for itself, or they all do that together first.
"""

import math
from functools import partial

from tvm import ir, relax, s_tir, te, tirx

from qcompile.graph import Shape
from qcompile.graph.dims import is_static
from qcompile.ops.registry import compute
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.core.layouts import WeightLayout
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry, problem_of
from qcompile.schedules.cpu import epilogue, generic
from qcompile.schedules.cpu.gemm import register_tile
from qcompile.schedules.cpu.instructions import dots_for
from qcompile.schedules.cpu.packing import Channels
from qcompile.schedules.cpu.winograd.floats import FLOAT_F4, needs_winograd
from qcompile.schedules.cpu.winograd.patches import (
    WinogradKnobs,
    mean_cost,
    patches_of,
    patchings,
    transforms_for,
    weight_bytes,
)
from qcompile.schedules.cpu.winograd.transforms import BY_SIZE, row_of
from qcompile.schedules.cpu.winograd.weights import transformed_weights
from qcompile.schedules.tir.loops import cuts_of, extent_of, round_up, unravel
from qcompile.schedules.tir.prefetch import prefetch
from qcompile.schedules.tir.strips import vectorize
from qcompile.schedules.tir.tasks import share_out
from qcompile.targets import Target

# The cost of a product in the direct method, with its loads. It is set a little low, since
# Winograd's weights take more memory.
_DIRECT_COST = 1.15
# Bytes that arrive from beyond a core's caches per issued instruction; an estimate.
_STREAMED_BYTES = 8


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem, target = problem_of(group), program.target
    if problem is None or problem.geometry.window.size != (3, 3):
        return Declined()
    geometry, dots = problem.geometry, dots_for(target, problem.x_type)
    shared = program.layout
    panels = (shared.vectors, shared.block) if shared else None
    if max(*geometry.window.strides, *geometry.window.dilation, geometry.groups) > 1:
        return Declined("it has strides, dilation or groups")
    if problem.is_float:
        if not needs_winograd(problem):
            return Declined("it has too few or too many channels")
        _, space = patchings(geometry, dots[0], (FLOAT_F4.size,), target, program.threads, panels)
        return _lower(group, program, Operands(problem, dots[0]), program.choose(space))
    dot = next((each for each in dots if each.x_type == "int16"), None)
    if dot is None or not geometry.reduction_length:
        return Declined("the target has no dot product of int16")
    largest = max(map(abs, problem.weight_range)), problem.largest_accumulator
    sizes = tuple(size for size, each in BY_SIZE.items() if each.is_exact(*largest))
    if shared:
        sizes = tuple(size for size in sizes if size == shared.size)
    cost, space = patchings(geometry, dot, sizes, target, program.threads, panels)
    if not space.ranked:
        return Declined("it is too small, or its accumulators could overflow")
    cost += _streaming_cost(geometry, dot, space.ranked[0].size, target)
    direct = mean_cost([_direct_cost(each, dots[0], dot) for each in geometry.samples])
    if program.knobs is None and not shared and cost > direct:
        return Declined("the direct method is faster")
    return _lower(group, program, Operands(problem, dot), program.choose(space))


def _lower(group: Group, program: Program, operands: Operands, knobs: WinogradKnobs) -> Lowered:
    geometry, dot, target = operands.problem.geometry, operands.dot, program.target
    channels = Channels(geometry.outputs, knobs.block, knobs.vectors * dot.lanes)
    weights = transformed_weights(
        group, program, operands, channels, transforms_for(dot, knobs.size)
    )
    kernel = group.kernel(program, "winograd")
    transformed = _input_transform(kernel, operands, knobs)
    outputs = _declare(group, kernel, operands, knobs, channels, transformed, weights)
    schedule = partial(_schedule, target, dot, knobs, kernel.read(weights).name, len(outputs))
    method = f"Winograd {knobs.size}x{knobs.size} {dot.name}"
    layout = WeightLayout(dot.name, knobs.tiles, knobs.vectors, knobs.block, knobs.size)
    return Lowered(kernel.call(outputs, schedule, (knobs, dot)), method, layout=layout)


def _direct_cost(geometry: Geometry, best: Dot, wide: Dot) -> float:
    """The direct method's cost in issues of `wide`, if `best` is as quick for each register."""
    vectors = geometry.images * geometry.rows * geometry.columns
    vectors *= math.ceil(geometry.outputs / wide.lanes)
    return (
        _DIRECT_COST
        * vectors
        * geometry.reduction_length
        / wide.depth
        * wide.per_register
        / best.per_register
    )


def _streaming_cost(geometry: Geometry, dot: Dot, size: int, target: Target) -> float:
    """Transformed weights that outgrow the cache are used too briefly to hide their fetching."""
    return max(0, weight_bytes(geometry, dot, size) - target.l2_bytes) / _STREAMED_BYTES


def _input_lanes(inputs: int, dot: Dot, target: Target) -> int:
    return min(8 * target.vector_bytes // dot.bits, 2 ** math.ceil(math.log2(max(inputs, 2))))


def _patch_axes(patches: Shape) -> Shape:
    """The axes that find a patch: one, unless that would take divisions by run-time sizes."""
    return (math.prod(patches),) if is_static(*patches) else patches


def _input_transform(kernel: Kernel, operands: Operands, knobs: WinogradKnobs) -> te.Tensor:
    """The input transform B' (d - zx) B as [patch, i, j, tile, channel], in whole vectors."""
    problem, dot, size = operands.problem, operands.dot, knobs.size
    geometry, transforms = problem.geometry, transforms_for(dot, size)
    patches, span = patches_of(geometry, size, knobs.down, knobs.across), transforms.span
    inputs = round_up(geometry.inputs, _input_lanes(geometry.inputs, dot, kernel.program.target))
    zero = problem.x_zero(kernel, 0)

    def pixel(*index: ir.Expr) -> ir.Expr:
        *patch, r, s, c = index
        image, down, across = patch if patch[1:] else unravel(patch[0], patches)
        row = down * knobs.down * size + r - geometry.window.padding[0]
        column = across * knobs.across * size + s - geometry.window.padding[1]
        inside = tirx.all(row >= 0, row < geometry.height, column >= 0, column < geometry.width)
        xq = problem.x(kernel, image, row, column * geometry.inputs + c)
        xq = te.if_then_else(c < geometry.inputs, te.if_then_else(inside, xq, zero), zero)
        return xq if problem.is_float else xq.astype("int16") - zero.astype("int16")

    seen = *_patch_axes(patches), knobs.down * size + 2, knobs.across * size + 2, inputs
    staged = compute(seen, pixel, "staged", cuts=[[-1, geometry.inputs]])

    def down(*index: ir.Expr) -> ir.Expr:
        *patch, i, s, tile, c = index
        top, left = tile // knobs.across * size, tile % knobs.across * size
        return row_of(
            transforms.input_transform,
            i,
            [staged(*patch, top + r, left + s, c) for r in range(span)],
        )

    shape = *_patch_axes(patches), span, span, knobs.down * knobs.across, inputs
    half = compute(shape, down, "input_half")

    def across(*index: ir.Expr) -> ir.Expr:
        *patch, i, j, tile, c = index
        values = [half(*patch, i, s, tile, c) for s in range(span)]
        return row_of(transforms.input_transform, j, values)

    return compute(shape, across, "transformed")


def _declare(
    group: Group,
    kernel: Kernel,
    operands: Operands,
    knobs: WinogradKnobs,
    channels: Channels,
    transformed: te.Tensor,
    weights: relax.Expr,
) -> list[te.Tensor]:
    dot, geometry = operands.dot, operands.problem.geometry
    transforms = transforms_for(dot, knobs.size)
    size, span, tiles = knobs.size, transforms.span, knobs.down * knobs.across
    patches = patches_of(geometry, size, knobs.down, knobs.across)
    axes, padded = _patch_axes(patches), round_up(tiles, knobs.tiles)
    k_blocks, width = math.ceil(geometry.inputs / dot.depth), channels.panels * channels.panel

    def operand(*index: ir.Expr) -> ir.Expr:
        """A last register tile that is not full repeats the last tile."""
        *at, tile, c = index
        return transformed(*at, te.min(tile, tiles - 1) if padded > tiles else tile, c)

    activations = register_tile.held(
        dot, (*axes, span, span, padded, k_blocks * dot.depth), operand
    )

    def dots(*index: ir.Expr) -> ir.Expr:
        *patch, block, i, j, tile, panel, lane = index
        k_block, k = reduced = [te.reduce_axis((0, n)) for n in (k_blocks, dot.depth)]
        x = activations(*patch, i, j, tile, k_block * dot.depth + k).astype(dot.accumulator_type)
        word = kernel.read(weights)(block, panel, i, j, k_block, lane)
        return te.sum(x * dot.part(word, k, dot.w_type), reduced)

    shape = *axes, channels.blocks, span, span, padded, channels.panels, channels.panel
    products = epilogue.store_tiles(compute(shape, dots, "dots"))

    def down(*index: ir.Expr) -> ir.Expr:
        *at, a, j, tile, c = index
        dtype = "float32" if operands.problem.is_float else "uint32"  # which may wrap around
        column = [products(*at, i, j, tile, c).astype(dtype) for i in range(span)]
        return row_of(transforms.output_transform, a, column)

    half = compute((*axes, channels.blocks, size, span, tiles, width), down, "output_half")

    def across(
        image: ir.Expr, row: ir.Expr, column: ir.Expr, block: ir.Expr, c: ir.Expr
    ) -> ir.Expr:
        patch = [image, row // size // knobs.down, column // size // knobs.across]
        if len(axes) == 1:
            patch = [(patch[0] * patches[1] + patch[1]) * patches[2] + patch[2]]
        tile = row // size % knobs.down * knobs.across + column // size % knobs.across
        values = [half(*patch, block, row % size, j, tile, c) for j in range(span)]
        return transforms.unscaled(row_of(transforms.output_transform, column % size, values))

    covered = patches[1] * knobs.down * size, patches[2] * knobs.across * size
    outputs = compute((geometry.images, *covered, channels.blocks, width), across, "outputs")
    return group.finish(
        kernel,
        (geometry.images, geometry.rows, geometry.columns, channels.blocks, channels.block),
        outputs,
        lambda *index: [*index[:3], index[3] * channels.block + index[4]],
    )


def _schedule(
    target: Target,
    dot: Dot,
    knobs: WinogradKnobs,
    weights: str,
    result_count: int,
    sch: s_tir.Schedule,
) -> None:
    image, row, column, block, channel = sch.get_loops("outputs")
    patch_row, tile_row, a = sch.split(row, [None, knobs.down, knobs.size])
    patch_column, tile_column, b = sch.split(column, [None, knobs.across, knobs.size])
    vector, lane = sch.split(channel, [None, dot.lanes])
    share, block = sch.split(block, [knobs.shares or 1, None])
    sch.reorder(patch_row, patch_column, share, block, tile_row, tile_column, vector, a, b, lane)
    epilogue.attach_results(sch, result_count, tile_column, target)
    if is_static(extent_of(sch, patch_column)):
        epilogue.vectorize_tiles(sch, result_count)
    sch.compute_at(sch.get_sblock("output_half"), vector, preserve_unit_loops=True)
    epilogue.unroll_tile(sch, sch.get_loops("output_half")[-4:], dot.lanes)
    epilogue.unroll_tile(sch, [a, b, lane], dot.lanes)

    sch.compute_at(sch.get_sblock("accumulators"), block, preserve_unit_loops=True)
    i, j, tile, channel = sch.get_loops("accumulators")[-4:]
    run, tile = sch.split(tile, [None, knobs.tiles])
    panel, position = sch.split(channel, [None, knobs.vectors * dot.lanes])
    sch.reorder(panel, i, j, run, tile, position)
    sch.compute_at(sch.get_sblock("dots"), run, preserve_unit_loops=True)
    epilogue.unroll_tile(sch, [tile, position], dot.lanes)
    tile, one_panel, position, k_block, _ = sch.get_loops("dots")[-5:]
    sch.reorder(one_panel, k_block, tile, position)
    register_tile.hold(sch, dot)
    if knobs.prefetched:
        prefetch(sch, run, weights)

    _schedule_input_transform(target, dot, sch, share if knobs.shares else None)
    # Streams a power of two apart would share one set of the cache.
    line = 8 * 64 // dot.bits
    sch.storage_align(sch.get_sblock("transformed"), 0, -3, factor=2 * line, offset=line)
    sch.storage_align(sch.get_sblock("accumulators"), 0, -3, factor=32, offset=16)
    if knobs.threaded:
        share_out(sch, [image, patch_row, patch_column, share, *[block] * (not knobs.shares)])
    register_tile.schedule(sch, dot, 1, knobs.unroll)


def _schedule_input_transform(
    target: Target, dot: Dot, sch: s_tir.Schedule, patch: s_tir.schedule.LoopRV | None
) -> None:
    """Transforms each patch inside the loop `patch`, or else everything first, on all threads."""
    staged, half, transformed = map(sch.get_sblock, ("staged", "input_half", "transformed"))
    if patch is not None:
        sch.compute_at(transformed, patch, preserve_unit_loops=True)
    *own_patch, i, j, tile, channel = sch.get_loops(transformed)
    lanes = _input_lanes(extent_of(sch, channel), dot, target)
    # `compute_at` trims the loop to the channels that are read, but the tensors hold whole vectors.
    # A predicate for the last one would make the transform scalar.
    vector, lane = sch.split(channel, [None, lanes], disable_predication=True)
    sch.reorder(tile, vector, i, j, lane)
    sch.compute_at(half, vector, preserve_unit_loops=True)
    sch.compute_at(staged, tile if patch is None else patch, preserve_unit_loops=True)
    vectorize(sch, sch.get_loops(staged)[-1], lanes, cuts_of(sch, staged, -1))
    if patch is None and own_patch[1:]:
        share_out(sch, [*own_patch, tile])
    elif patch is None:
        generic.parallelize(sch, [*own_patch, tile, vector, i, j, lane], 2, target)
    epilogue.unroll_tile(sch, sch.get_loops(half)[-4:], lanes)
    epilogue.unroll_tile(sch, [i, j, lane], lanes)
