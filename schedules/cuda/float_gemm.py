"""The template for float convolutions and matmuls: an implicit GEMM.

Each result adds its rounded products in the order of the reduction, in either kernel and with any
knobs. Those are the bits of the plain expression, and of a CPU without FMA.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import ir, relax, tirx

from qcompile import ops
from qcompile.graph import Extent
from qcompile.graph.dims import ceil_div
from qcompile.ops.registry import compute
from qcompile.ops.rounding import product
from qcompile.ops.serial import held, when
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.cuda import generic
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.float_weights import FloatLayer, float_layer_of
from qcompile.schedules.cuda.gemm_knobs import GemmKnobs, gemm_space, is_tiled
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.matrices import ImplicitGemm
from qcompile.schedules.cuda.ordered_sums import SUMS, OrderedSums, threads_for
from qcompile.schedules.cuda.register_tiles import StagedTile, ThreadTile, k_blocks
from qcompile.schedules.cuda.statements import (
    Buffers,
    Guarded,
    Words,
    call_written,
    expression,
    grid,
    load_piece,
    or_zero,
)
from qcompile.schedules.tir.loops import unravel
from qcompile.targets import Gpu


def lower(group: Group, program: Program) -> Lowered | Declined:
    if (layer := float_layer_of(group)) is None:
        return Declined()
    gemm = ImplicitGemm(layer.problem)
    sizes = gemm.sizes
    if not sizes.reduction_length:
        return Declined("its reduction length is 0")
    assert isinstance(program.target, Gpu)
    knobs = program.choose(gemm_space(sizes, sizes.reduction_length, program.target))
    packed = _transposed_weights(group, program, gemm) if group.op == ops.FLOAT_CONV2D else None
    kernel, tiled = group.kernel(program, "float_gemm"), is_tiled(sizes)

    def write(results: Buffers) -> None:
        writer = _FloatGemm(layer, gemm, kernel, packed, knobs, Epilogue(group, kernel, results))
        if tiled != 0:
            writer.write_tiles(tiled)
        if tiled != 1:
            writer.write_rows(1 - tiled)

    return Lowered(call_written(kernel, Epilogue.types(group), write), "float_gemm")


def _transposed_weights(group: Group, program: Program, gemm: ImplicitGemm) -> relax.Expr:
    """A convolution's weights as [k, output], the form that a matmul's have already."""
    kernel = group.kernel(program, "pack")
    weights = compute(
        (gemm.sizes.reduction_length, gemm.geometry.outputs),
        lambda k, output: gemm.problem.w(kernel, 0, output, *gemm.tap(k)),
        "weights",
    )
    return kernel.call([weights], generic.schedule)[0]


@dataclass(frozen=True)
class _FloatGemm:
    layer: FloatLayer
    gemm: ImplicitGemm
    kernel: Kernel
    packed: relax.Expr | None
    knobs: GemmKnobs
    epilogue: Epilogue

    def _left(self, gemm: ir.Expr, row: ir.Expr) -> Callable[[ir.Expr], Guarded]:
        """The elements of a row. Rows past the end repeat the last."""
        row = tirx.min(row, expression(self.gemm.sizes.rows - 1))
        position = [held(i) for i in self.gemm.position(gemm, row)]
        return partial(self.gemm.element, self.kernel, gemm, position)

    def _right(self, gemm: ir.Expr, k: ir.Expr, first: ir.Expr) -> Words:
        """The stored words of four adjacent columns."""
        problem, sizes = self.gemm.problem, self.gemm.sizes

        def element(n: int) -> Guarded:
            exists = tirx.all(k < sizes.reduction_length, first + n < sizes.columns)
            channel = self.gemm.channel(gemm, first + n)
            if self.packed is not None:
                return exists, self.kernel.read(self.packed)(k, channel)
            return exists, problem.w(self.kernel, problem.weight_set(gemm), channel, 0, 0, k)

        return load_piece(element, whole=sizes.columns % WORDS == 0)

    def _finish(self, gemm: ir.Expr, row: ir.Expr, column: ir.Expr, total: ir.Expr) -> None:
        self.epilogue.store(self.gemm.pixel(gemm, row), self.gemm.channel(gemm, column), total)

    def write_tiles(self, runs: Extent) -> None:
        knobs, sizes, depth = self.knobs, self.gemm.sizes, self.knobs.depth
        counts = (
            sizes.gemms,
            ceil_div(sizes.rows, knobs.rows),
            ceil_div(sizes.columns, knobs.columns),
        )
        with grid(runs * counts[0] * counts[1] * counts[2], knobs.threads) as (block, threads):
            gemm, down, across = map(held, unravel(block, counts))
            corner = down * knobs.rows, across * knobs.columns

            def left(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
                element = self._left(gemm, corner[0] + line)
                whole = self.gemm.geometry.group_inputs % WORDS == 0
                return lambda at: load_piece(lambda n: element(at * depth + first + n), whole)

            def right(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
                return lambda at: self._right(gemm, at * depth + line, corner[1] + first)

            x = StagedTile(threads, "float32", (knobs.rows, depth), left)
            w = StagedTile(
                threads, "float32", (depth, knobs.columns), right, convert=self.layer.widened_piece
            )
            tile = ThreadTile(threads, knobs.across, knobs.thread_rows, knobs.thread_columns)
            with k_blocks(ceil_div(sizes.reduction_length, depth), x, w):
                tile.add_products(x.words, w.words)
            with tile.results(corner, (sizes.rows, sizes.columns)) as result:
                self._finish(gemm, *result)

    def write_rows(self, runs: Extent) -> None:
        """Adjacent blocks take the rows of the same columns, and so share weights in the cache."""
        sizes, count = self.gemm.sizes, threads_for(self.knobs.loaders)
        counts = sizes.gemms, ceil_div(sizes.columns, SUMS), sizes.rows
        with grid(runs * counts[0] * counts[1] * counts[2], count) as (block, threads):
            gemm, panel, row = map(held, unravel(block, counts))
            element = self._left(gemm, row)

            def terms(k: ir.Expr, first: ir.Expr) -> Words:
                x, words = held(or_zero(element(k))), self._right(gemm, k, panel * SUMS + first)
                return [product(x, w) for w in self.layer.widened_piece(words)]

            total = OrderedSums(threads, self.knobs.turns).add(sizes.reduction_length, terms)
            column = panel * SUMS + threads.index
            with when(threads.index < SUMS, column < sizes.columns):
                self._finish(gemm, row, column, total)
