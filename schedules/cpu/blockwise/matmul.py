"""The template for matmuls by blockwise weights, for one row or many.

    for each strip of output channels:                         threads
        for each whole tile of rows, and then each other row:
            for each block of the reduction:
                accumulate the block in a register tile
                scale it, and add it to the tile's float totals
            run the epilogue on the tile

A strip's weights are read from memory once, where they lie in the library's file, and stay in the
cache for the other rows. With ARM's `sdot` they are unpacked once for all whole tiles.
Every result is computed in one order, whichever tile it falls in.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile import ops
from qcompile.graph import Extent, dtype_of, shape_of
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops import blockwise
from qcompile.ops.block_weights import PANEL, widened_scale
from qcompile.ops.registry import read_broadcast
from qcompile.ops.rounding import MAGIC_BITS
from qcompile.ops.serial import Position, scratch, when
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.cpu.blockwise.products import (
    LONGEST_RUN,
    ByteProducts,
    FloatProducts,
    MatrixProducts,
    TileRun,
    products_for,
)
from qcompile.schedules.cpu.blockwise.statements import (
    Buffers,
    VectorVariable,
    across_lanes,
    as_type,
    counted,
    from_magic,
    once,
    store_vector,
    vector,
    written_by,
)
from qcompile.schedules.cpu.blockwise.strip_weights import StripWeights
from qcompile.schedules.cpu.blockwise.tiling import StripTiling, strip_tilings
from qcompile.schedules.tir.loops import hidden_count, power_of_two, unravel
from qcompile.schedules.tir.prefetch import hint
from qcompile.schedules.tir.strips import substitute

_MAGIC_RANGE = 2**22  # of the integers that `from_magic` converts


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != ops.BLOCK_MATMUL:
        return Declined()
    x, words, _, zeros = group.operands
    known = group.known_value(zeros)
    zero = int(known) if known is not None and known.dtype == "uint8" and not known.ndim else None
    bits, block = (int(group.attributes[name]) for name in ("bits", "block"))
    products = products_for(program.target, quantized=dtype_of(x) == "int32")
    rows, columns = math.prod(group.shape[:-1]), group.shape[-1]
    blocks = shape_of(words)[1] * 32 // bits // block
    tiling = program.choose(strip_tilings(products, program.target, columns * blocks * block))

    kernel = group.kernel(program, "block_matmul")
    per_block = shape_of(x)[-1] if dtype_of(x) == "int32" else block
    operands = [kernel.read(x, (rows, blocks, per_block)), *map(kernel.read, group.operands[1:])]
    epilogue = _epilogue(group, kernel)

    def write(sources: Buffers, results: Buffers) -> None:
        buffer_of = {each.op: b for each, b in zip(kernel.inputs, sources, strict=True)}
        buffers = [buffer_of[operand.op] for operand in operands]
        matmul = _BlockMatmul(products, tiling, bits, block, blocks, zero, buffers)
        matmul.write(rows, columns, partial(epilogue, results), results)

    types = [((rows, columns), dtype_of(result)) for result in group.results]
    outputs = written_by("block_matmul", kernel.inputs, types, write)
    dot = products.matrix if isinstance(products, MatrixProducts) else products.dot
    return Lowered(kernel.call(outputs, lambda _: None), dot.name)


# Takes a row, a column and the matmul's value there, and stores that element of each result.
Epilogue = Callable[[Position, ir.Expr, ir.Expr], tirx.Stmt]


def _epilogue(group: Group, kernel: Kernel) -> Callable[..., tirx.Stmt]:
    """An `Epilogue` that takes the results' buffers first. Its operands join the kernel's now."""
    names = tirx.Var("row", "int32"), tirx.Var("column", "int32"), tirx.Var("total", "float32")
    index = [*unravel(names[0], group.shape[:-1]), names[1]]
    elements = [
        group.evaluate(
            kernel,
            result,
            {group.anchor: names[2]},
            lambda x: read_broadcast(kernel.read(x), index),
        )
        for result in group.results
    ]

    def stores(results: Buffers, *values: Position) -> tirx.Stmt:
        pairs = zip(results, elements, strict=True)
        body = tirx.stmt_seq(*(tirx.BufferStore(out, value, names[:2]) for out, value in pairs))
        for name, value in zip(names, values, strict=True):
            body = substitute(body, name, tirx.const(value) if isinstance(value, int) else value)
        return body

    return stores


@dataclass(frozen=True)
class _BlockMatmul:
    products: ByteProducts | FloatProducts
    tiling: StripTiling
    bits: int
    block: int
    blocks: int
    zero: int | None  # the zero point, if it is one known integer
    operands: Buffers  # activations [row, block, position], and the weights' three tensors

    def write(self, rows: Extent, columns: int, epilogue: Epilogue, results: Buffers) -> None:
        tiling = self.tiling
        tiles, others = rows // tiling.rows, rows % tiling.rows
        with (T.parallel if tiling.threaded else T.serial)(0, -(-columns // tiling.strip)) as strip:
            totals = scratch(tiling.rows * tiling.strip, "float32")
            for first, count, height, width in (
                (0, tiles, tiling.rows, tiling.columns),
                (tiles * tiling.rows, others, 1, tiling.row_columns),
            ):
                if count != 0:
                    weights = self._weights(strip, count if height > 1 else 0)
                    with counted(count) as tile:
                        row = kernel_expression(first) + tile * height
                        for result in results if height > 1 else ():
                            self._prefetch_results(result, strip, row, height)
                        self._band(totals, weights, row, height, width)
                        self._finish(totals, strip, columns, epilogue, row, height)

    def _weights(self, strip: ir.Expr, tiles: Extent) -> StripWeights:
        """The strip's weights, for that many tiles of several rows."""
        products, words = self.products, self.operands[1]
        length = math.gcd(self.block, 8 if isinstance(products, FloatProducts) else LONGEST_RUN)
        weights = StripWeights(
            words, self.bits, self.zero, self.tiling, strip, products.dot.lanes, length
        )
        if tiles != 0 and isinstance(products, ByteProducts) and products.shares_units:
            return weights.prepare(products, tiles)
        return weights

    def _prefetch_results(self, result: ir.Var, strip: ir.Expr, row: ir.Expr, height: int) -> None:
        """A tile's rows lie too far apart for the hardware to fetch them ahead of the stores."""
        width = self.tiling.strip
        with counted(height) as r:
            # A row need not start a cache line, so its last element may lie in one more.
            for column in (*range(0, width, PANEL), width - 1):
                T.add_to_parent(hint(result, row + r, strip * width + column))

    def _band(
        self, totals: ir.Var, weights: StripWeights, row: ir.Expr, height: int, width: int
    ) -> None:
        """Fills `totals` with `height` rows of a strip, by register tiles of `width` channels."""
        lanes, strip_width = self.products.dot.lanes, self.tiling.strip
        span = max(width, PANEL)
        zero = tirx.Broadcast(tirx.const(0, "float32"), lanes)
        with counted(strip_width // span) as part:
            for column in range(0, span, width):
                starts = range(column, column + width, lanes)
                tile = [[VectorVariable(zero) for _ in starts] for _ in range(height)]
                with counted(self.blocks) as block:
                    self._add_block(tile, row, weights, part * (span // PANEL), starts, block)
                for r, vectors in enumerate(tile):
                    for start, total in zip(starts, vectors, strict=True):
                        store_vector(totals, total.value, r * strip_width + part * span + start)

    def _add_block(
        self,
        tile: list[list[VectorVariable]],
        row: Position,
        weights: StripWeights,
        skipped: Position,
        channels: range,
        block: Position,
    ) -> None:
        products, lanes = self.products, self.products.dot.lanes
        x, _, scales, zeros = self.operands
        places = [weights.place(skipped, channel) for channel in channels]

        def of_block(buffer: ir.Var) -> list[ir.Expr]:
            return [vector(buffer, panel, block, lane, lanes=lanes) for panel, lane in places]

        def extra(r: int, word: int) -> ir.Expr:
            return x[row + r, block, self.block // 4 + word]

        for buffer in (each for each in (scales, zeros) if len(each.shape)):
            weights.prefetch(buffer, skipped, channels, block)
        w_zeros = [as_type(products.accumulator_type, zero) for zero in of_block(zeros)]
        add: Callable[[TileRun], None]
        if isinstance(products, FloatProducts):
            nothing = tirx.Broadcast(tirx.const(0, "float32"), lanes)
            initial = [[nothing for _ in places] for _ in tile]
            whole = str(zeros.dtype) == "uint8"
            add = partial(products.add, zeros=[once(zero) for zero in w_zeros], whole=whole)
        else:
            words = [extra(r, blockwise.SUM_WORD) for r in range(len(tile))]
            initial = self._corrections(weights.offset(products), words, w_zeros)
            add = products.add
        accumulators = [[VectorVariable(value) for value in values] for values in initial]
        self._add_runs(add, accumulators, row, weights, skipped, channels, block)
        w_scales = [once(widened_scale(scale)) for scale in of_block(scales)]
        for r, pair in enumerate(zip(tile, accumulators, strict=True)):
            for total, each, w_scale in zip(*pair, w_scales, strict=True):
                if isinstance(products, FloatProducts):
                    total.set(products.dot.emit(total.value, each.value, w_scale))
                else:
                    x_scale = tirx.reinterpret("float32", extra(r, blockwise.SCALE_WORD))
                    x_scale = tirx.Broadcast(x_scale, lanes)
                    real = from_magic(each.value) if self._uses_magic else each.value
                    total.set(total.value + blockwise.scaled_sum(real, x_scale, w_scale))

    @property
    def _uses_magic(self) -> bool:
        """Whether accumulators start from `MAGIC_BITS`, so that a subtraction converts them."""
        largest_weight = 255 if self.zero is None else max(self.zero, 2**self.bits - 1 - self.zero)
        pays = isinstance(self.products, ByteProducts) and self.products.shares_units
        return pays and self.block * largest_weight * 128 < _MAGIC_RANGE

    def _corrections(
        self, offset: int, sum_words: list[ir.Expr], zeros: list[ir.Expr]
    ) -> list[list[ir.Expr]]:
        """The last term of sum(x * (w - z)) == sum(x * (w - offset)) + (offset - z) * sum(x)."""
        lanes, start = self.products.dot.lanes, MAGIC_BITS * self._uses_magic
        if self.zero is not None and not (offset - self.zero) % blockwise.SUM_FACTOR:
            factor = (offset - self.zero) // blockwise.SUM_FACTOR
            return [
                [tirx.Broadcast(word * factor + start, lanes)] * len(zeros) for word in sum_words
            ]
        factors = [once(offset - zero) for zero in zeros]
        x_sums = (tirx.Broadcast(blockwise.sum_in(word), lanes) for word in sum_words)
        return [[factor * x_sum + start for factor in factors] for x_sum in x_sums]

    def _add_runs(
        self,
        add: Callable[[TileRun], None],
        accumulators: list[list[VectorVariable]],
        row: Position,
        weights: StripWeights,
        skipped: Position,
        channels: range,
        block: Position,
    ) -> None:
        x, length = self.operands[0], weights.run_length
        runs, prepared = self.block // length, weights.prepared is not None
        # In one basic block, LLVM would multiply the scales first and spill the products.
        apart = prepared and not isinstance(self.products, MatrixProducts)
        with T.serial(0, tirx.max(hidden_count(runs), 1)) if apart else counted(runs) as run:
            first_x = run * (length if isinstance(self.products, FloatProducts) else length // 4)

            def activations(r: int, position: int, count: int) -> ir.Expr:
                at = row + r, block, first_x + position
                return vector(x, *at, lanes=count) if count > 1 else x[at]

            def words(v: int, word: int) -> ir.Expr:
                return weights.read(skipped, channels[v], block * runs + run, word)

            weights.prefetch_run(skipped, channels, block * runs + run)
            add(TileRun(length, self.bits, accumulators, activations, words, prepared))

    def _finish(
        self,
        totals: ir.Var,
        strip: ir.Expr,
        columns: int,
        epilogue: Epilogue,
        row: Position,
        height: int,
    ) -> None:
        width = self.tiling.strip

        def of_strip(count: int) -> None:
            with counted(height) as r:

                def element(c: ir.Expr) -> tirx.Stmt:
                    return epilogue(row + r, strip * width + c, totals[r * width + c])

                start = 0
                while start < count:
                    lanes = min(power_of_two(count - start), 4 * self.products.dot.lanes)
                    across_lanes(start, lanes, element)
                    start += lanes

        whole, rest = divmod(columns, width)
        if not whole or not rest:
            of_strip(rest or width)
            return
        with when(strip < whole):
            of_strip(width)
        with when(strip >= whole):
            of_strip(rest)
