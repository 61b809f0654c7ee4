"""The template for matmuls by blockwise weights, which it reads where they lie.

Each block of the reduction has an accumulator of its own, which is scaled and added to the result
in order, as on a CPU. For a few rows those are the terms of ordered sums: a thread block takes one
panel, and a thread one block of four of its columns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, te, tirx
from tvm.script.ir_builder import tirx as T

from qcompile import ops
from qcompile.graph import Extent, dtype_of, shape_of
from qcompile.graph.dims import ceil_div
from qcompile.ops import blockwise
from qcompile.ops.block_weights import BLOCK_MULTIPLE, PANEL, parameter_at, widened_scale
from qcompile.ops.rounding import product
from qcompile.ops.serial import held, store, when
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.gemm_knobs import GemmKnobs, gemm_space, is_tiled
from qcompile.schedules.cuda.intrinsics import DP4A, TOP_BITS, WORDS
from qcompile.schedules.cuda.matrices import GemmSizes
from qcompile.schedules.cuda.ordered_sums import OrderedSums, threads_for
from qcompile.schedules.cuda.register_tiles import StagedTile, ThreadTile, k_blocks
from qcompile.schedules.cuda.statements import (
    Buffers,
    Guarded,
    Words,
    call_written,
    copy_words,
    expression,
    filled,
    grid,
    load_piece,
    registers,
    unrolled,
    unrolled_grid,
    when_needed,
)
from qcompile.schedules.tir.loops import unravel
from qcompile.targets import Gpu

_OCTET = BLOCK_MULTIPLE  # the weights that are unpacked together
_LONGEST_RUN = 32  # the weights of a block that are multiplied without a loop
_LOW_NIBBLES = 0x0F0F0F0F


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != ops.BLOCK_MATMUL:
        return Declined()
    x, words, *_ = group.operands
    bits, block = (int(group.attributes[name]) for name in ("bits", "block"))
    blocks, quantized = shape_of(words)[1] * 32 // bits // block, dtype_of(x) == "int32"
    length = blocks * block // (4 if quantized else 1)
    sizes = GemmSizes(1, math.prod(group.shape[:-1]), group.shape[-1], length)

    def fits(knobs: GemmKnobs) -> bool:
        """A K block holds whole runs, and a thread has two accumulators for each result."""
        registers_suffice = knobs.thread_rows <= 4
        return knobs.across == PANEL and registers_suffice and (quantized or knobs.depth >= 32)

    assert isinstance(program.target, Gpu)
    knobs = program.choose(gemm_space(sizes, blocks, program.target, fits))
    kernel, tiled = group.kernel(program, "block_matmul"), is_tiled(sizes)
    source = kernel.read(x, (sizes.rows, blocks, shape_of(x)[-1] if quantized else block))
    operands = _BlockOperands(bits, block, blocks, source, *map(kernel.read, group.operands[1:]))

    def write(results: Buffers) -> None:
        epilogue = Epilogue(group, kernel, results)
        if tiled != 0:
            _write_tiles(operands, sizes, knobs, epilogue, tiled)
        if tiled != 1:
            _write_rows(operands, sizes, knobs, epilogue, 1 - tiled)

    outputs = call_written(kernel, Epilogue.types(group), write)
    return Lowered(outputs, "block_dp4a" if quantized else "block_floats")


@dataclass(frozen=True)
class _BlockOperands:
    """The operands, and the arithmetic that both kernels share."""

    bits: int
    block: int
    blocks: int
    x: te.Tensor  # [row, block, word]
    words: te.Tensor
    scales: te.Tensor
    zeros: te.Tensor

    @property
    def dtype(self) -> str:
        """Of the activations' words, and of a block's accumulator."""
        return str(self.x.dtype)

    @property
    def quantized(self) -> bool:
        return self.dtype == "int32"

    @property
    def x_words(self) -> int:
        """In an octet."""
        return _OCTET // 4 if self.quantized else _OCTET

    @property
    def w_words(self) -> int:
        return _OCTET * self.bits // 32

    @property
    def run_octets(self) -> int:
        return math.gcd(self.block, _LONGEST_RUN) // _OCTET

    @property
    def runs(self) -> int:
        """In a block."""
        return self.block // _OCTET // self.run_octets

    def of_column(self, column: ir.Expr, block: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The weights' scale and zero point."""
        scale = widened_scale(parameter_at(self.scales, column, block))
        return held(scale), held(parameter_at(self.zeros, column, block).astype(self.dtype))

    def of_row(self, row: ir.Expr, block: ir.Expr) -> Words:
        """The scale and the sum of quantized activations."""
        if not self.quantized:
            return []
        scale, total = (
            self.x(row, block, self.block // 4 + word)
            for word in (blockwise.SCALE_WORD, blockwise.SUM_WORD)
        )
        return held(tirx.reinterpret("float32", scale)), held(blockwise.sum_in(total))

    def unpacked(self, stored: Words, zero: ir.Expr) -> Words:
        """An octet of weights: two words of signed bytes, or floats less their zero point."""
        if self.bits == 4:
            stored = [stored[0] & _LOW_NIBBLES, stored[0] >> 4 & _LOW_NIBBLES]
        if self.quantized:
            return [held(word ^ TOP_BITS if self.bits == 8 else word) for word in stored]
        values = ((word >> 8 * n) & 255 for word in stored for n in range(4))
        return [held(value.astype("float32") - zero) for value in values]

    def added(self, accumulator: ir.Expr, x: Words, w: Words) -> ir.Expr:
        for pair in zip(x, w, strict=True):
            if self.quantized:
                accumulator = DP4A.emit(accumulator, *pair)
            else:
                accumulator = accumulator + product(*pair)
        return accumulator

    def term(self, accumulator: ir.Expr, of_row: Words, of_column: Words) -> ir.Expr:
        """What a block adds to a result."""
        w_scale, zero = of_column
        if not self.quantized:
            return product(accumulator, w_scale)
        (x_scale, x_sum), offset = of_row, 128 if self.bits == 8 else 0
        return blockwise.scaled_sum(accumulator + (offset - zero) * x_sum, x_scale, w_scale)


def _write_rows(
    operands: _BlockOperands, sizes: GemmSizes, knobs: GemmKnobs, epilogue: Epilogue, runs: Extent
) -> None:
    counts = ceil_div(sizes.columns, PANEL), sizes.rows
    x_words, w_words = operands.x_words, operands.w_words
    with grid(runs * math.prod(counts), threads_for(knobs.loaders)) as (number, threads):
        panel, row = unravel(number, counts)

        def terms(block: ir.Expr, first: ir.Expr) -> Words:
            of_columns = [
                operands.of_column(panel * PANEL + first + n, block) for n in range(WORDS)
            ]
            of_row, sums = operands.of_row(row, block), filled(tirx.const(0, operands.dtype), WORDS)
            with T.serial(0, operands.runs) as run, unrolled(operands.run_octets) as step:
                octet = run * operands.run_octets + step
                x, w = registers(operands.dtype, x_words), registers("int32", w_words, WORDS)
                for n in range(0, x_words, WORDS):
                    at = operands.x(row, block, octet * x_words + n)
                    copy_words(min(x_words, WORDS), x[n], at)
                for n in range(w_words):
                    word = (block * (operands.block // _OCTET) + octet) * w_words + n
                    copy_words(WORDS, w[n, 0], operands.words(panel, word, first))
                for j, (_, zero) in enumerate(of_columns):
                    weights = operands.unpacked([w[n, j] for n in range(w_words)], zero)
                    store(sums, j, operands.added(sums[j], [x[n] for n in range(x_words)], weights))
            return [operands.term(sums[j], of_row, own) for j, own in enumerate(of_columns)]

        total = OrderedSums(threads, knobs.turns).add(operands.blocks, terms)
        column = panel * PANEL + threads.index
        with when(threads.index < PANEL, column < sizes.columns):
            epilogue.store(row, column, total)


def _write_tiles(
    operands: _BlockOperands, sizes: GemmSizes, knobs: GemmKnobs, epilogue: Epilogue, runs: Extent
) -> None:
    """The weights stay packed in shared memory. Rows and columns past the end repeat others."""
    counts = ceil_div(sizes.columns, knobs.columns), ceil_div(sizes.rows, knobs.rows)
    octets, (panels, stored, _) = knobs.depth // operands.x_words, operands.words.shape
    per_block, w_depth = sizes.reduction_length // operands.blocks, octets * operands.w_words
    with grid(runs * math.prod(counts), knobs.threads) as (number, threads):
        across, down = unravel(number, counts)
        corner = held(down * knobs.rows), held(across * knobs.columns)

        def row_at(line: ir.Expr) -> ir.Expr:
            return tirx.min(corner[0] + line, expression(sizes.rows - 1))

        def column_at(position: ir.Expr) -> ir.Expr:
            panel = tirx.min(tirx.truncdiv(corner[1] + position, PANEL), panels - 1)
            return panel * PANEL + position % PANEL

        def left(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
            def element(k: ir.Expr) -> Guarded:
                word = operands.x(row_at(line), k // per_block, k % per_block)
                return k < sizes.reduction_length, word

            whole = not operands.quantized
            return lambda at: load_piece(lambda n: element(at * knobs.depth + first + n), whole)

        def right(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
            panel = held(column_at(first) // PANEL)

            def element(word: ir.Expr) -> Guarded:
                return word < stored, operands.words(panel, word, first % PANEL)

            return lambda at: load_piece(lambda _: element(at * w_depth + line), whole=True)

        x = StagedTile(threads, operands.dtype, (knobs.rows, knobs.depth), left)
        w = StagedTile(threads, "int32", (w_depth, knobs.columns), right)
        tile = ThreadTile(threads, knobs.across, knobs.thread_rows, knobs.thread_columns)
        sums = filled(tirx.const(0, operands.dtype), *tile.shape)
        staged_runs, all_runs = octets // operands.run_octets, operands.blocks * operands.runs
        with (
            k_blocks(ceil_div(all_runs, staged_runs), x, w) as k_block,
            unrolled(staged_runs) as own,
            when_needed(all_runs % staged_runs > 0, k_block * staged_runs + own < all_runs),
        ):
            run = k_block * staged_runs + own
            block, (rows, columns) = run // operands.runs, map(range, tile.shape)
            of_rows = [operands.of_row(row_at(tile.row(i)), block) for i in rows]
            of_columns = [operands.of_column(column_at(tile.column(j)), block) for j in columns]
            with unrolled(operands.run_octets) as step:
                octet = own * operands.run_octets + step
                _add_octet(operands, tile, sums, (x.words, w.words), octet, of_columns)
            with when_needed(operands.runs > 1, (run + 1) % operands.runs == 0):
                for i, of_row in enumerate(of_rows):
                    for j, of_column in enumerate(of_columns):
                        term = operands.term(sums[i, j], of_row, of_column)
                        store(tile.totals, i, j, tile.totals[i, j] + term)
                with unrolled_grid(*tile.shape) as index:
                    store(sums, *index, tirx.const(0, operands.dtype))
        with tile.results(corner, (sizes.rows, sizes.columns)) as result:
            epilogue.store(*result)


def _add_octet(
    operands: _BlockOperands,
    tile: ThreadTile,
    sums: ir.Var,
    staged: Buffers,
    octet: ir.Expr,
    of_columns: list[tuple[ir.Expr, ir.Expr]],
) -> None:
    (left, right), x_words, w_words = staged, operands.x_words, operands.w_words
    x = tile.left_words(left, octet * x_words, x_words)
    for j, (_, zero) in enumerate(of_columns):
        stored = [held(right[octet * w_words + n, tile.column(j)]) for n in range(w_words)]
        weights = operands.unpacked(stored, zero)
        with unrolled(tile.shape[0]) as i:
            store(
                sums, i, j, operands.added(sums[i, j], [x[i, n] for n in range(x_words)], weights)
            )
