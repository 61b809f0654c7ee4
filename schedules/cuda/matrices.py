"""A convolution or matmul as a batch of GEMMs, and an integer one as GEMMs on signed bytes.

There is one GEMM for each group or image with weights of its own. Its left matrix is the im2col
matrix, with a row for each pixel, and is never stored: a thread gathers 16 bytes of a row, a
*piece*, from the input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import ir, relax, te, tirx

from qcompile.graph import Extent, Shape, dims
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.registry import compute
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Program
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry, Problem, problem_of
from qcompile.schedules.cpu.packing import zero_beyond
from qcompile.schedules.cuda import generic
from qcompile.schedules.cuda.epilogue import pixel_index
from qcompile.schedules.cuda.intrinsics import DP4A, PIECE, TOP_BITS, word_at
from qcompile.schedules.tir.loops import unravel

ONES = 0x01010101


@dataclass(frozen=True)
class GemmSizes:
    """Each is an `Extent`, and an `int` in `typical`."""

    gemms: Any
    rows: Any
    columns: Any
    reduction_length: Any

    @property
    def typical(self) -> "GemmSizes":
        return GemmSizes(*map(dims.typical, vars(self).values()))


@dataclass(frozen=True)
class Weights:
    words: relax.Expr  # [GEMM's weights, padded column, padded K / 4]
    sums: relax.Expr  # the sum of w' for each column


def matrices_of(group: Group) -> "Matrices | Declined":
    problem = problem_of(group)
    if problem is None or problem.is_float:
        return Declined()
    if not problem.geometry.reduction_length:
        return Declined("its reduction length is 0")
    return Matrices(problem)


@dataclass(frozen=True)
class ImplicitGemm:
    problem: Problem

    @property
    def geometry(self) -> Geometry:
        return self.problem.geometry

    @property
    def sizes(self) -> GemmSizes:
        g = self.geometry
        batches = g.images if g.weight_sets != 1 else 1
        rows = g.images * g.rows * g.columns // batches
        return GemmSizes(batches * g.groups, rows, g.group_outputs, g.reduction_length)

    @property
    def view(self) -> Shape:
        """The results in their order: a batch, a row, a group and a column."""
        sizes, groups = self.sizes, self.geometry.groups
        return sizes.gemms // groups, sizes.rows, groups, sizes.columns

    def gemm(self, batch: ir.Expr, group: ir.Expr) -> ir.Expr:
        return batch * self.geometry.groups + group

    def locate(self, group: Group, *index: ir.Expr) -> list[ir.Expr]:
        """From an index of `view` to one of the group's shape, after its flat pixel."""
        batch, row, own, column = index
        return pixel_index(group, batch * self.sizes.rows + row, own * self.sizes.columns + column)

    def pixel(self, gemm: ir.Expr, row: ir.Expr) -> ir.Expr:
        return gemm * self.sizes.rows + row if self.geometry.weight_sets != 1 else row

    def channel(self, gemm: ir.Expr, column: ir.Expr) -> ir.Expr:
        return self._group(gemm) * self.sizes.columns + column

    def weights_of(self, gemm: ir.Expr) -> ir.Expr | int:
        several = self.geometry.weight_sets != 1
        return self.problem.weight_set(gemm) if several else gemm

    def _group(self, gemm: ir.Expr) -> ir.Expr | int:
        return gemm if self.geometry.groups > 1 else 0

    def tap(self, element: ir.Expr) -> list[ir.Expr]:
        """The row and column in the window, and the input channel."""
        if self.geometry.window.taps == 1:
            return [tirx.const(0, "int32"), tirx.const(0, "int32"), element]
        return unravel(element, (*self.geometry.window.size, self.geometry.group_inputs))

    def position(self, gemm: ir.Expr, row: ir.Expr) -> list[ir.Expr]:
        """The image, row and column of the output that a GEMM's row stands for."""
        geometry = self.geometry
        return unravel(self.pixel(gemm, row), (geometry.images, geometry.rows, geometry.columns))

    def element(
        self,
        kernel: Kernel,
        gemm: ir.Expr,
        position: Sequence[ir.Expr],
        k: ir.Expr,
        padded: bool = True,
    ) -> tuple[ir.Expr, ir.Expr]:
        """Whether an element of a left row lies in the input, and its load.

        Only in a `padded` row may `k` be past the reduction's end.
        """
        geometry, window = self.geometry, self.geometry.window
        (image, *output), (*tap, c) = position, self.tap(k)
        cell, inside = [], [k < geometry.reduction_length] * padded
        for axis, extent in enumerate((geometry.height, geometry.width)):
            before, after = window.padding[axis::2]
            i = output[axis] * window.strides[axis] + tap[axis] * window.dilation[axis]
            cell.append(i - before)
            inside += [i >= before] * (before != 0) + [i < before + extent] * (after != 0)
        j = cell[1] * geometry.inputs + self._group(gemm) * geometry.group_inputs + c
        return tirx.all(tirx.const(True), *inside), self.problem.x(kernel, image, cell[0], j)


class Matrices(ImplicitGemm):
    """An integer problem's GEMMs."""

    @property
    def operands(self) -> Operands:
        return Operands(self.problem, DP4A)

    @property
    def has_whole_pieces(self) -> bool:
        """Whether each piece is one aligned load."""
        return self.geometry.group_inputs % PIECE == 0

    def pack(self, group: Group, program: Program, columns: Extent, padded_k: Extent) -> Weights:
        """The weights, padded to `columns` by repeating the last, and to `padded_k` with zeros."""
        kernel, geometry, sizes = group.kernel(program, "pack"), self.geometry, self.sizes

        def word(weights: ir.Expr, column: ir.Expr, k_block: ir.Expr) -> ir.Expr:
            own = weights if geometry.weight_sets != 1 else 0
            output = self.channel(weights, te.min(column, sizes.columns - 1))

            def value(k: ir.Expr) -> ir.Expr:
                weight = self.operands.weight(kernel, own, output, *self.tap(k))
                return zero_beyond(k, sizes.reduction_length, weight)

            return DP4A.word([value(4 * k_block + k) for k in range(4)])

        shape = geometry.weight_sets * geometry.groups, columns
        words, k_block = (
            compute((*shape, padded_k // 4), word, "words"),
            te.reduce_axis((0, kernel_expression(padded_k // 4))),
        )
        sums = compute(
            shape, lambda *i: te.sum(DP4A.emit(0, words(*i, k_block), ONES), k_block), "weight_sums"
        )
        return Weights(*kernel.call([words, sums], generic.schedule))

    def left(
        self, kernel: Kernel, gemm: ir.Expr, row: ir.Expr, word: ir.Expr, padded_k: Extent
    ) -> ir.Expr:
        """One word of a left row that is padded to `padded_k`. Padding holds the zero point."""
        zero = self.problem.x_zero(kernel, self.pixel(gemm, row))
        padded = padded_k != self.geometry.reduction_length
        source = partial(self.element, kernel, gemm, self.position(gemm, row), padded=padded)
        if self.geometry.group_inputs % 4:
            return DP4A.word([te.if_then_else(*source(4 * word + k), zero) for k in range(4)])
        inside, xq = source(4 * word)
        return te.if_then_else(inside, word_at(xq), DP4A.word([zero] * 4))

    def signed(self, word: ir.Expr) -> ir.Expr:
        """Shifts a word of four quantized values to signed bytes, x'."""
        return word ^ TOP_BITS if self.problem.x_type == "uint8" else word

    def total(
        self,
        kernel: Kernel,
        weights: Weights,
        at: tuple[ir.Expr, ir.Expr, ir.Expr],
        dots: ir.Expr,
        row_sums: relax.Expr | None,
    ) -> ir.Expr:
        """The op's accumulator at a GEMM, row and column: `dots` with the zero-point corrections.

        `row_sums` are the sums of x - zx, which only weights that are not centered need.
        """
        gemm, row, column = at
        operands, own = self.operands, self.weights_of(gemm)
        x_zero = operands.x_zero(kernel, self.pixel(gemm, row)).astype("int32")
        value = dots - x_zero * kernel.read(weights.sums)(own, column)
        if row_sums is None:
            return value
        weight_set = own if self.geometry.weight_sets != 1 else 0
        w_zero = operands.w_zero(kernel, weight_set, self.channel(gemm, column))
        of_row = kernel.read(row_sums, (self.sizes.gemms, self.sizes.rows))(gemm, row)
        return value - w_zero.astype("int32") * of_row


def tiles(size: int, tile: int) -> int:
    return math.ceil(size / tile)
