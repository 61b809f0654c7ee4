"""The template that quantizes activations by blocks. A thread takes the four values of one word."""

import math
from functools import reduce
from operator import add

from tvm import ir, te, tirx

from qcompile import ops
from qcompile.graph import Extent
from qcompile.graph.dims import ceil_div
from qcompile.ops import blockwise
from qcompile.ops.rounding import f32
from qcompile.ops.serial import held, store, when
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cuda.intrinsics import DP4A
from qcompile.schedules.cuda.statements import (
    barrier,
    call_written,
    expression,
    grid,
    load_piece,
    shared,
)
from qcompile.schedules.cuda.threads import BLOCK_THREADS


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != ops.QUANTIZE_BLOCKS:
        return Declined()
    if len(group.calls) > 1:
        return Declined("other ops are fused with it")
    count, block = math.prod(group.shape[:-1]), int(group.attributes["block"])
    kernel = group.kernel(program, "quantize_blocks")
    x, types = kernel.read(group.operands[0], (count, block)), [((count, group.shape[-1]), "int32")]
    outputs = call_written(kernel, types, lambda results: _write(x, results[0], count, block // 4))
    return Lowered(outputs, "blocks")


def _write(x: te.Tensor, result: ir.Var, count: Extent, words: int) -> None:
    together, is_float = BLOCK_THREADS // words, x.dtype == "float32"
    with grid(ceil_div(count, together), BLOCK_THREADS) as (number, threads):
        own, word = threads.index // words, threads.index % words
        block = number * together + own
        exists = tirx.all(own < together, block < expression(count))

        def of_block(value: ir.Expr) -> list[ir.Expr]:
            """The `value` of each thread that has a word of the same block."""
            values = shared("int32", BLOCK_THREADS)
            store(values, threads.index, value)
            barrier()
            return [values[tirx.min(own, together - 1) * words + n] for n in range(words)]

        values = load_piece(lambda n: (exists, x(block, 4 * word + n)), whole=is_float)
        scale = f32(1)
        if is_float:
            peaks = of_block(reduce(tirx.Max, map(blockwise.magnitude_bits, values)))
            peak = held(reduce(tirx.Max, peaks))
            scale, multiplier = blockwise.block_scale(peak), held(blockwise.block_multiplier(peak))
            values = [held(blockwise.block_quantized(value, multiplier)) for value in values]
        sums = of_block(reduce(add, (value.astype("int32") for value in values)))
        with when(exists):
            store(result, block, word, DP4A.word(values))
        with when(exists, word == 0):
            store(result, block, words + blockwise.SCALE_WORD, tirx.reinterpret("int32", scale))
            total = reduce(add, sums) * blockwise.SUM_FACTOR
            store(result, block, words + blockwise.SUM_WORD, total)
