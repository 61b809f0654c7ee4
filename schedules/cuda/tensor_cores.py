"""The template for integer convolutions and matrix products on tensor cores: an implicit GEMM.

each block takes a tile of rows and columns, and for each K block of `depth` elements:
    its threads move the pieces that they fetched from registers to shared memory
    they start to fetch the next K block's
    each warp multiplies its part of the tile, over its slice of the K block
the accumulators go through shared memory, and adjacent threads run adjacent channels' epilogues
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

from tvm import ir, relax, s_tir, te
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import Shape, dims
from qcompile.ops.registry import compute
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.cuda import dp4a, intrinsics, wmma
from qcompile.schedules.cuda.epilogue import by_pixel
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.matrices import Matrices, Weights, matrices_of
from qcompile.schedules.cuda.threads import BARRIER, WARP, attach_results, place, unroll
from qcompile.schedules.cuda.tiling import PIECES_TOGETHER, SKEW, BlockTiling, tilings
from qcompile.schedules.cuda.wmma import TILE
from qcompile.schedules.tir.loops import extent_of, round_up, unravel
from qcompile.targets import Gpu

# With fewer rows or columns, most of every tile would be padding.
_FEWEST = TILE // 2
_ROW_AXIS = 2  # of the accumulators
_PIECE_AXIS = 4  # the axis of pieces in a staged operand


def lower(group: Group, program: Program) -> Lowered | Declined:
    matrices = matrices_of(group)
    if isinstance(matrices, Declined):
        return matrices
    sizes = matrices.sizes
    if min(sizes.typical.rows, sizes.typical.columns) < _FEWEST:
        return Declined(f"its {sizes.rows} x {sizes.columns} results fill too little of a tile")
    assert isinstance(program.target, Gpu)
    tiling = program.choose(tilings(sizes.typical, program.target))
    padded = round_up(sizes.columns, tiling.columns), round_up(sizes.reduction_length, tiling.depth)
    weights = matrices.pack(group, program, *padded)
    row_sums = dp4a.row_sums(group, program, matrices)
    kernel = group.kernel(program, "tensor_cores")
    totals = _declare(kernel, matrices, tiling, weights, row_sums)
    outputs = group.finish(
        kernel, matrices.view, totals, partial(matrices.locate, group), by_pixel(group)
    )
    schedule = partial(_schedule, matrices, tiling, len(outputs))
    return Lowered(kernel.call(outputs, schedule, tiling), "wmma")


def _declare(
    kernel: Kernel,
    matrices: Matrices,
    tiling: BlockTiling,
    weights: Weights,
    row_sums: relax.Expr | None,
) -> te.Tensor:
    """The op's accumulators in the matrices' view, padded to whole blocks."""
    sizes = matrices.sizes
    rows, columns = round_up(sizes.rows, tiling.rows), round_up(sizes.columns, tiling.columns)
    padded_k = round_up(sizes.reduction_length, tiling.depth)

    def inputs(gemm: ir.Expr, row: ir.Expr, word: ir.Expr) -> ir.Expr:
        return matrices.left(kernel, gemm, te.min(row, sizes.rows - 1), word, padded_k)

    def packed(gemm: ir.Expr, column: ir.Expr, word: ir.Expr) -> ir.Expr:
        return kernel.read(weights.words)(matrices.weights_of(gemm), column, word)

    def dot(*index: ir.Expr) -> ir.Expr:
        gemm, part, down, across, i, j = index
        counts = padded_k // tiling.depth, tiling.turns, WORDS, 4
        k_block, turn, word, k = axes = [te.reduce_axis((0, n)) for n in counts]
        piece = turn * tiling.slices + part
        pair = x(gemm, k_block, piece, down, i, word), w(gemm, k_block, piece, across, j, word)
        return te.sum(intrinsics.product(*pair, k), axes)

    def total(batch: ir.Expr, row: ir.Expr, group: ir.Expr, column: ir.Expr) -> ir.Expr:
        gemm = matrices.gemm(batch, group)
        value = reduce(add, (acc(gemm, part, row, column) for part in range(tiling.slices)))
        at = gemm, te.min(row, sizes.rows - 1), te.min(column, sizes.columns - 1)
        return matrices.total(kernel, weights, at, value, row_sums)

    x = _operand(
        "left", (sizes.gemms, rows, padded_k), tiling, tiling.rows, inputs, matrices.signed
    )
    w = _operand("right", (sizes.gemms, columns, padded_k), tiling, tiling.columns, packed)
    shape = sizes.gemms, tiling.slices, rows // TILE, columns // TILE, TILE, TILE
    dots = compute(shape, dot, "dots")
    acc = compute(
        (sizes.gemms, tiling.slices, rows, columns),
        lambda gemm, part, i, j: dots(gemm, part, i // TILE, j // TILE, i % TILE, j % TILE),
        "accumulators",
    )
    batches, _, groups, _ = matrices.view
    return compute((batches, rows, groups, columns), total, "totals")


def _operand(
    name: str,
    shape: Shape,
    tiling: BlockTiling,
    side: int,
    read: Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr],
    convert: Callable[[ir.Expr], ir.Expr] = lambda word: word,
) -> te.Tensor:
    """A matrix on its way through threads' registers and shared memory to a warp's tiles.

    Its lines are rows or columns, of which a block takes `side`. The block's threads cover a patch
    of pieces and tiles at a time, and each has axes of its own, so that TVM can tell that a thread
    stages only what it fetched.
    """
    gemms, lines, padded_k = shape
    k_blocks, tiles = padded_k // tiling.depth, side // TILE
    deep = min(tiling.pieces, tiling.threads // TILE)
    wide = min(tiles, tiling.threads // TILE // deep)
    patches = gemms, lines // side, k_blocks, tiling.pieces // deep, deep, tiles // wide, wide

    def fetch(*index: ir.Expr) -> ir.Expr:
        gemm, block, k_block, along, piece, across, tile, i, word = index
        line = block * side + (across * wide + tile) * TILE + i
        return read(gemm, line, (k_block * tiling.pieces + along * deep + piece) * WORDS + word)

    def load(*index: ir.Expr) -> ir.Expr:
        gemm, k_block, piece, tile, i, word = index
        block, *own = unravel(tile, (lines // side, tiles // wide, wide))
        return staged(gemm, block, k_block, piece // deep, piece % deep, *own, i, word)

    fetched = compute((*patches, TILE, WORDS), fetch, f"{name}_fetched")
    staged = compute((*patches, TILE, WORDS), lambda *i: convert(fetched(*i)), f"{name}_staged")
    shape = gemms, k_blocks, tiling.pieces, lines // TILE, TILE, WORDS
    return compute(shape, load, f"{name}_tiles")


def _schedule(matrices: Matrices, tiling: BlockTiling, results: int, sch: s_tir.Schedule) -> None:
    batch, row, group, column = sch.get_loops("totals")
    down, row = sch.split(row, [None, tiling.rows])
    across, column = sch.split(column, [None, tiling.columns])
    sch.reorder(group, down, across, row, column)
    rows = [row]
    if tiling.columns < WARP:  # a warp reads two rows, which must be two apart to share no bank
        outer, pair, row = sch.split(row, [None, 2, 2])
        sch.reorder(row, pair)
        rows = [outer, row, pair]
    block, result = sch.fuse(batch, group, down, across), sch.fuse(*rows, column)
    sch.bind(block, "blockIdx.x")
    sch.parallel(result)
    sch.set_scope("totals", 0, "local")

    gemm, part, row, column = place(sch, "accumulators", block, "shared")
    warp_row, down, store = sch.split(row, [tiling.warps_down, None, TILE])
    warp_column, across, column = sch.split(column, [tiling.warps_across, None, TILE])
    sch.reorder(warp_column, down, across, store)
    warp = sch.fuse(gemm, part, warp_row, warp_column)
    sch.bind(warp, "threadIdx.y")
    unroll(sch, down, across)

    *tiles, i, j, k_block, turn, word, k = place(sch, "dots", warp, wmma.ACCUMULATORS)
    sch.reorder(k_block, turn, *tiles, i, j, word, k)
    *left_tiles, load_left, _ = place(sch, "left_tiles", turn, wmma.LEFT)
    *right_tiles, load_right, _ = place(sch, "right_tiles", turn, wmma.RIGHT)
    unroll(sch, *tiles, *left_tiles, *right_tiles)
    staging = _share_out(sch, place(sch, "left_staged", k_block, "shared"), tiling)
    _share_out(sch, place(sch, "right_staged", k_block, "shared"), tiling)
    _share_out(sch, place(sch, "left_fetched", k_block), tiling, whole=matrices.has_whole_pieces)
    _share_out(sch, place(sch, "right_fetched", k_block), tiling)
    for name in "left_staged", "right_staged":
        sch.storage_align(name, 0, _PIECE_AXIS, WARP, tiling.piece_skew)
    attach_results(sch, results, result)

    start = sch.decompose_reduction("dots", k_block)
    sch.tensorize(sch.get_loops(start)[-2], wmma.clear())
    sch.tensorize(load_left, wmma.move("load_left_tile"))
    sch.tensorize(load_right, wmma.move("load_right_tile"))
    sch.tensorize(i, wmma.multiply())
    stored = sch.blockize(store)
    sch.tensorize(stored, wmma.move("store_tile", tiling.columns + SKEW))
    sch.storage_align(stored, 0, _ROW_AXIS, 2 * SKEW, SKEW)
    sch.unroll(turn)
    for loop in staging, turn, result:
        sch.annotate(loop, BARRIER, 1)
    if dims.greatest(extent_of(sch, k_block)) > 1:
        # The loop fetches and stages the left, does the same for the right, and multiplies. The
        # fetches run one K block ahead.
        sch.annotate(k_block, "software_pipeline_stage", [0, 1, 0, 1, 1])
        sch.annotate(k_block, "software_pipeline_order", [2, 0, 3, 1, 4])


def _share_out(
    sch: s_tir.Schedule, loops: list[LoopRV], tiling: BlockTiling, *, whole: bool = True
) -> LoopRV:
    """Gives adjacent threads adjacent pieces of a line, and returns the outermost loop."""
    *outer, piece, across, tile, i, word = loops
    run, piece = sch.split(piece, [None, min(extent_of(sch, piece), PIECES_TOGETHER)])
    sch.reorder(across, tile, run, i, piece)
    warp, thread = sch.split(sch.fuse(tile, run, i, piece), [tiling.threads // WARP, WARP])
    sch.bind(warp, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")
    unroll(sch, *outer, across)
    (sch.vectorize if whole else sch.unroll)(word)
    return outer[0]
