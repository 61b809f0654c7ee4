"""The template for integer convolutions and matrix products on tensor cores: an implicit GEMM.

each block takes a tile of rows and columns, and for each step of `depth` terms:
    its threads gather pieces of both matrices into shared memory
    each warp multiplies its part of the tile, over its slice of the terms
the sums go through shared memory, from which adjacent threads finish adjacent channels
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

from tvm import ir, relax, s_tir, te
from tvm.s_tir.schedule import LoopRV

from qcompile.ops.registry import compute
from qcompile.schedules.cuda import dp4a, intrinsics, wmma
from qcompile.schedules.cuda.intrinsics import PIECE, WORDS
from qcompile.schedules.cuda.matrices import Matrices, Weights, matrices_of
from qcompile.schedules.cuda.threads import BARRIER, WARP, attach_results, place, unroll
from qcompile.schedules.cuda.tiling import SKEW, Tiling, default_tiling
from qcompile.schedules.cuda.wmma import TILE
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.loops import round_up
from qcompile.targets import Gpu

# With fewer rows or columns, most of every tile would be padding.
_FEWEST = TILE // 2


def lower(group: Group, program: Program) -> Lowered | Declined:
    matrices = matrices_of(group)
    if isinstance(matrices, Declined):
        return matrices
    sizes = matrices.sizes
    if min(sizes.rows, sizes.columns) < _FEWEST:
        return Declined(f"its {sizes.rows} x {sizes.columns} results fill too little of a tile")
    assert isinstance(program.target, Gpu)
    tiling = default_tiling(sizes, program.target)
    padded = round_up(sizes.columns, tiling.columns), round_up(sizes.terms, tiling.depth)
    weights = matrices.pack(group, program, *padded)
    row_sums = dp4a.row_sums(group, program, matrices)
    kernel = group.kernel(program, "tensor_cores")
    totals = _declare(kernel, matrices, tiling, weights, row_sums)
    outputs = group.finish(kernel, matrices.view, totals, partial(matrices.locate, group))
    schedule = partial(_schedule, matrices, tiling, len(outputs))
    return Lowered(kernel.call(outputs, schedule, tiling), "wmma")


def _declare(
    kernel: Kernel,
    matrices: Matrices,
    tiling: Tiling,
    weights: Weights,
    row_sums: relax.Expr | None,
) -> te.Tensor:
    """The op's sums in the matrices' view, padded to whole blocks."""
    sizes = matrices.sizes
    rows, columns = round_up(sizes.rows, tiling.rows), round_up(sizes.columns, tiling.columns)
    terms = round_up(sizes.terms, tiling.depth)

    def operand(lines: int, word: Callable[..., ir.Expr], name: str) -> te.Tensor:
        """As [product, piece, row or column, word], so that a tile is contiguous."""
        return compute((sizes.products, terms // PIECE, lines, WORDS), word, name)

    def in_tiles(staged: te.Tensor, lines: int, name: str) -> te.Tensor:
        shape = sizes.products, terms // PIECE, lines // TILE, TILE, WORDS
        return compute(shape, lambda p, n, tile, i, word: staged(p, n, tile * TILE + i, word), name)

    def gather(product: ir.Expr, piece: ir.Expr, row: ir.Expr, word: ir.Expr) -> ir.Expr:
        row = te.min(row, sizes.rows - 1)
        return matrices.left(kernel, product, row, piece * WORDS + word, terms)

    def weight(product: ir.Expr, piece: ir.Expr, column: ir.Expr, word: ir.Expr) -> ir.Expr:
        own = matrices.weights_of(product)
        return kernel.read(weights.words)(own, column, piece * WORDS + word)

    def dot(*index: ir.Expr) -> ir.Expr:
        product, part, down, across, i, j = index
        counts = terms // tiling.depth, tiling.turns, WORDS, 4
        step, turn, word, k = axes = [te.reduce_axis((0, n)) for n in counts]
        piece = step * tiling.pieces + turn * tiling.slices + part
        pair = x(product, piece, down, i, word), w(product, piece, across, j, word)
        return te.sum(intrinsics.product(*pair, k), axes)

    def total(batch: ir.Expr, row: ir.Expr, group: ir.Expr, column: ir.Expr) -> ir.Expr:
        product = matrices.product(batch, group)
        cell = row // TILE, column // TILE, row % TILE, column % TILE
        value = reduce(add, (sums(product, part, *cell) for part in range(tiling.slices)))
        at = product, te.min(row, sizes.rows - 1), te.min(column, sizes.columns - 1)
        return matrices.total(kernel, weights, at, value, row_sums)

    codes = operand(rows, gather, "codes")
    x = in_tiles(operand(rows, lambda *i: matrices.signed(codes(*i)), "left"), rows, "left_tiles")
    w = in_tiles(operand(columns, weight, "right"), columns, "right_tiles")
    shape = sizes.products, tiling.slices, rows // TILE, columns // TILE, TILE, TILE
    dots = compute(shape, dot, "dots")
    sums = compute(shape, lambda *i: dots(*i), "sums")
    batches, _, groups, _ = matrices.view
    return compute((batches, rows, groups, columns), total, "totals")


def _schedule(matrices: Matrices, tiling: Tiling, results: int, sch: s_tir.Schedule) -> None:
    batch, row, group, column = sch.get_loops("totals")
    down, row = sch.split(row, [None, tiling.rows])
    across, column = sch.split(column, [None, tiling.columns])
    sch.reorder(group, down, across, row, column)
    block, result = sch.fuse(batch, group, down, across), sch.fuse(row, column)
    sch.bind(block, "blockIdx.x")
    sch.parallel(result)
    sch.set_scope("totals", 0, "local")

    product, part, down, across, store, _ = place(sch, "sums", block, "shared")
    warp_row, down = sch.split(down, [tiling.warps_down, None])
    warp_column, across = sch.split(across, [tiling.warps_across, None])
    sch.reorder(warp_column, down)
    warp = sch.fuse(product, part, warp_row, warp_column)
    sch.bind(warp, "threadIdx.y")
    unroll(sch, down, across)

    *tiles, i, j, step, turn, word, k = place(sch, "dots", warp, wmma.SUMS)
    sch.reorder(step, turn, *tiles, i, j, word, k)
    *left_tiles, load_left, _ = place(sch, "left_tiles", turn, wmma.LEFT)
    *right_tiles, load_right, _ = place(sch, "right_tiles", turn, wmma.RIGHT)
    unroll(sch, *tiles, *left_tiles, *right_tiles)
    fetch, thread = _stage(sch, "left", step, tiling)
    _stage(sch, "right", step, tiling)
    (sch.vectorize if matrices.has_whole_pieces else sch.unroll)(place(sch, "codes", thread)[-1])
    attach_results(sch, results, result)

    start = sch.decompose_reduction("dots", step)
    sch.tensorize(sch.get_loops(start)[-2], wmma.clear())
    sch.tensorize(load_left, wmma.move("load_left_tile"))
    sch.tensorize(load_right, wmma.move("load_right_tile"))
    sch.tensorize(i, wmma.multiply())
    sch.tensorize(store, wmma.move("store_tile"))
    sch.unroll(turn)
    for loop in fetch, turn, result:
        sch.annotate(loop, BARRIER, 1)


def _stage(sch: s_tir.Schedule, name: str, step: LoopRV, tiling: Tiling) -> tuple[LoopRV, LoopRV]:
    """Adjacent threads move adjacent pieces to shared memory. Returns their outer and last loop."""
    product, piece, line, word = place(sch, name, step, "shared")
    sch.storage_align(name, 0, 1, WARP, SKEW)
    sch.reorder(line, piece)
    pieces = sch.fuse(product, line, piece)
    turn, warp, thread = sch.split(pieces, [None, tiling.threads // WARP, WARP])
    sch.unroll(turn)
    sch.bind(warp, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(word)
    return turn, thread
