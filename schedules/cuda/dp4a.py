"""The template for integer GEMMs too narrow for tensor cores, such as a classifier at batch 1.

It uses split-K: a few adjacent threads, the *sharers*, each take a part of one result's reduction,
and their accumulators are added in shared memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from tvm import ir, relax, s_tir, te, tirx

from qcompile.graph import Extent, dims
from qcompile.ops.registry import compute
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.core.knobs import Space
from qcompile.schedules.cuda import intrinsics
from qcompile.schedules.cuda.epilogue import by_pixel
from qcompile.schedules.cuda.intrinsics import PIECE, WORDS
from qcompile.schedules.cuda.matrices import ONES, Matrices, matrices_of
from qcompile.schedules.cuda.threads import BLOCK_THREADS, WARP, attach_results, place, unroll
from qcompile.schedules.tir.loops import round_up, unravel
from qcompile.targets import Gpu, Target

_OfResult = Callable[[ir.Expr, ir.Expr], ir.Expr]


@dataclass(frozen=True)
class _Split:
    """How the results and their reductions are shared out among threads."""

    results: Extent
    sharers: int
    reduction_length: Extent  # padded to whole pieces for each sharer

    @property
    def per_block(self) -> int:
        return min(BLOCK_THREADS // self.sharers, dims.greatest(self.results))


@dataclass(frozen=True)
class Dp4aKnobs:
    sharers: int  # the threads for one result


def _space(results: Extent, reduction_length: Extent, target: Target) -> Space[Dp4aKnobs]:
    """Sharers are a power of two up to 32. By default they double until pieces or GPU run out."""
    assert isinstance(target, Gpu)
    sharers = 1
    while (
        sharers < min(WARP, dims.typical(reduction_length) // PIECE)
        and dims.typical(results) * sharers < target.resident_threads
    ):
        sharers *= 2
    return Space([Dp4aKnobs(sharers)], {"sharers": (1, 2, 4, 8, 16, WARP)})


def lower(group: Group, program: Program) -> Lowered | Declined:
    matrices = matrices_of(group)
    if isinstance(matrices, Declined):
        return matrices
    results, reduction_length = math.prod(matrices.view), matrices.sizes.reduction_length
    split = _split(
        results, reduction_length, program.choose(_space(results, reduction_length, program.target))
    )
    weights = matrices.pack(group, program, matrices.sizes.columns, split.reduction_length)
    of_rows, kernel = row_sums(group, program, matrices), group.kernel(program, "dp4a")

    def position(result: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        batch, row, own, column = unravel(result, matrices.view)
        return matrices.gemm(batch, own), row, column

    def right(result: ir.Expr, word: ir.Expr) -> ir.Expr:
        gemm, _, column = position(result)
        return kernel.read(weights.words)(matrices.weights_of(gemm), column, word)

    totals = _declare(
        matrices,
        split,
        lambda result, word: matrices.left(
            kernel, *position(result)[:2], word, split.reduction_length
        ),
        right,
        lambda result, dots: matrices.total(kernel, weights, position(result), dots, of_rows),
    )
    outputs = group.finish(
        kernel,
        (split.results,),
        totals,
        lambda result: matrices.locate(group, *unravel(result, matrices.view)),
        by_pixel(group),
    )
    schedule = partial(_schedule, matrices, split, len(outputs))
    return Lowered(kernel.call(outputs, schedule, split), "dp4a")


def row_sums(group: Group, program: Program, matrices: Matrices) -> relax.Expr | None:
    """Each row's sum of x - zx, as its product with ones; None if the weights are centered."""
    if matrices.operands.centers_weights:
        return None
    shape = matrices.sizes.gemms, matrices.sizes.rows
    results, reduction_length = math.prod(shape), matrices.sizes.reduction_length
    split = _split(
        results, reduction_length, _space(results, reduction_length, program.target).default
    )
    kernel = group.kernel(program, "row_sums")

    def left(result: ir.Expr, word: ir.Expr) -> ir.Expr:
        gemm, row = unravel(result, shape)
        return matrices.left(kernel, gemm, row, word, split.reduction_length)

    def total(result: ir.Expr, dots: ir.Expr) -> ir.Expr:
        zero = matrices.operands.x_zero(kernel, matrices.pixel(*unravel(result, shape)))
        return dots - split.reduction_length * zero.astype("int32")

    totals = _declare(matrices, split, left, lambda *_: tirx.const(ONES, "int32"), total)
    sums = compute((split.results,), lambda result: totals(result), "result0")
    return kernel.call([sums], partial(_schedule, matrices, split, 1), split)[0]


def _split(results: Extent, reduction_length: Extent, knobs: Dp4aKnobs) -> _Split:
    return _Split(results, knobs.sharers, round_up(reduction_length, PIECE * knobs.sharers))


def _declare(
    matrices: Matrices, split: _Split, left: _OfResult, right: _OfResult, total: _OfResult
) -> te.Tensor:
    """`left` and `right` give a word of a result's operands, and `total` corrects their product."""
    padded, pieces = round_up(split.results, split.per_block), split.reduction_length // PIECE

    def within(result: ir.Expr) -> ir.Expr:
        """A last block that is not full repeats the last result."""
        return te.min(result, split.results - 1) if padded != split.results else result

    def operand(read: _OfResult, name: str) -> te.Tensor:
        return compute(shape, lambda n, piece, word: read(within(n), piece * WORDS + word), name)

    def share(result: ir.Expr, sharer: ir.Expr) -> ir.Expr:
        k_block, word, k = axes = [
            te.reduce_axis((0, n)) for n in (pieces // split.sharers, WORDS, 4)
        ]
        at = result, k_block * split.sharers + sharer, word
        return te.sum(intrinsics.product(x(*at), w(*at), k), axes)

    def whole(result: ir.Expr) -> ir.Expr:
        return total(within(result), reduce(add, (shares(n, result) for n in range(split.sharers))))

    shape = padded, pieces, WORDS
    inputs, w = operand(left, "inputs"), operand(right, "weights")
    x = compute(shape, lambda *i: matrices.signed(inputs(*i)), "signed")
    dots = compute((padded, split.sharers), share, "dots")
    shares = compute((split.sharers, padded), lambda n, result: dots(result, n), "shares")
    return compute((padded,), whole, "totals")


def _schedule(matrices: Matrices, split: _Split, results: int, sch: s_tir.Schedule) -> None:
    block, result = sch.split(*sch.get_loops("totals"), [None, split.per_block])
    sch.bind(block, "blockIdx.x")
    sch.parallel(result)
    sch.set_scope("totals", 0, "local")
    sharer, own = place(sch, "shares", block, "shared")
    sch.reorder(own, sharer)
    thread = sch.fuse(own, sharer)
    # Each sharer's accumulators start in the bank after those that a warp stores for the last.
    sch.storage_align("shares", 0, 0, WARP, WARP // split.sharers % WARP)
    sch.parallel(thread)
    *_, k_block, word, k = place(sch, "dots", thread)
    unroll(sch, word, place(sch, "signed", k_block)[-1])
    sch.vectorize(place(sch, "weights", k_block)[-1])
    (sch.vectorize if matrices.has_whole_pieces else sch.unroll)(place(sch, "inputs", k_block)[-1])
    attach_results(sch, results, result)
    sch.decompose_reduction("dots", k_block)
    sch.tensorize(k, intrinsics.dp4a())
