"""The GEMM micro-kernel: a tile of accumulators, pixels by channels, kept in registers.

A template declares the block "dots", and orders its last loops as K block, pixel, channel, and
element of the K block.
"""

import math
from collections.abc import Callable

from tvm import ir, s_tir
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import Shape
from qcompile.graph.dims import known_divisor
from qcompile.ops.registry import compute
from qcompile.schedules.core.dot import Dot, broadcast_intrinsic, matrix_intrinsic
from qcompile.schedules.tir.loops import decompose, extent_of
from qcompile.schedules.tir.strips import vectorize

# The independent accumulators that keep two units busy with an instruction of four cycles.
_BUSY_ACCUMULATORS = 8


def short_tile(dot: Dot, pixels: int, vectors: int) -> int:
    """The pixels of the tiles that finish a line of run-time length: as many as cost no more time.

    A second pixel is free while the weights arrive. Where a dot product takes several
    instructions it is not, and only a quick addition waits for the last one.
    """
    free = 1 if dot.temporaries else max(2, _BUSY_ACCUMULATORS // (vectors * dot.registers))
    return min(pixels, max(1, free // dot.pixels) * dot.pixels)


def held(dot: Dot, shape: Shape, operand: Callable[..., ir.Expr]) -> Callable[..., ir.Expr]:
    """The activations as [..., pixel, k], by way of registers if `dot` multiplies by lane."""
    if not dot.held_words:
        return operand
    return compute(shape, operand, "held")


def hold(sch: s_tir.Schedule, dot: Dot) -> None:
    """Loads several K blocks' activations at once. Call it before placing their producer."""
    if not dot.held_words:
        return
    k_block, block = sch.get_loops("dots")[-4], sch.get_sblock("held")
    most, words = dot.held_words // dot.words, extent_of(sch, k_block)
    together = _dividing(sch, k_block, most)
    # A short run of odd length, as in a first layer, would take a load for each word.
    ragged = together == 1 and isinstance(words, int) and words < 2 * most
    load, word = sch.split(k_block, [None, words if ragged else together])
    sch.compute_at(block, load, preserve_unit_loops=True)
    pixel, elements = sch.get_loops(block)[-2:]
    sch.unroll(pixel)
    sch.unroll(word)
    vectorize(sch, elements, dot.held_words * dot.depth)


def schedule(sch: s_tir.Schedule, dot: Dot, k_loops: int, unroll: int = 1) -> list[LoopRV]:
    """Tensorizes the tile, and returns its loops over pixels.

    Call it after the loops around the tile are made parallel.
    """
    dots = sch.get_sblock("dots")
    *outer, row, position, _ = sch.get_loops(dots)
    first_k_loop = outer[-k_loops - bool(dot.held_words)]
    vector, lane = sch.split(position, [None, dot.channels])
    inner = [lane]
    if dot.pixels > 1:
        row, pixel = sch.split(row, [None, dot.pixels])
        inner = [pixel, lane]
        sch.transform_layout(dots, ("write", 0), _by_instruction(dot.channels))
    if dot.held_words:
        sch.reorder(vector, row, *inner)
    sch.unroll(row)
    sch.unroll(vector)
    start = decompose(sch, dots, first_k_loop)
    first_row = sch.get_loops(start)[-len(inner) - (1 if dot.held_words else 2)]
    sch.vectorize(sch.fuse(*sch.get_loops(start)[-len(inner) :]))
    sch.tensorize(inner[0], matrix_intrinsic(dot) if dot.pixels > 1 else broadcast_intrinsic(dot))
    if (together := _dividing(sch, outer[-1], unroll)) > 1:
        sch.unroll(sch.split(outer[-1], [None, together])[1])
    return [first_row, row]


def _dividing(sch: s_tir.Schedule, loop: LoopRV, most: int) -> int:
    """The largest factor of `most` that divides the loop's extent at every size."""
    return math.gcd(most, known_divisor(extent_of(sch, loop)))


def _by_instruction(channels: int) -> Callable[..., list[ir.Expr]]:
    """The layout in which one instruction's accumulators, of two pixels, are adjacent."""

    def moved(*index: ir.Expr) -> list[ir.Expr]:
        *line, p, block, panel, c = index
        return [*line, p // 2, block, panel, c // channels, p % 2, c % channels]

    return moved
