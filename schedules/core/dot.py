"""A dot-product instruction as data, and the tensor intrinsics that follow from it.

Every such instruction works on *words*. A word packs `depth` operands that are adjacent along the
reduction, such as four bytes in an int32. Each lane adds the products of one word of activations
and one word of weights to its 32-bit accumulator. The part of the reduction that one instruction
covers is a *K block*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import no_type_check

import numpy as np
from tvm import ir, s_tir, tirx
from tvm.script import tirx as T

from qcompile.schedules.tir.loops import hidden_count
from qcompile.schedules.tir.vectors import joined, lane_count


@dataclass(frozen=True)
class Dot:
    name: str
    lanes: int
    x_type: str
    w_type: str
    emit: Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr]  # takes accumulators, x words, w words
    temporaries: int = 0  # registers that it needs besides its operands
    registers: int = 1  # registers that its accumulators fill
    word_bytes: int = 4
    pixels: int = 1  # pixels that share a register of accumulators, each with an equal run of lanes
    held_words: int = 0  # words of a pixel that one load brings in, for multiplying by lane
    shuffles: bool = False  # whether the activations need a shuffle to get into place
    words: int = 1  # successive words that it takes at once, with their vectors side by side
    # Products that it adds in int16, which the weights must keep from saturating.
    int16_products: int = 0
    # Whether `lanes` is half of a register, whose other half has the same channels of a next pixel.
    paired: bool = False
    # A cheaper form for the same packed weights, if none of them is -128.
    symmetric: "Dot | None" = None

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.x_type).itemsize

    @property
    def depth(self) -> int:
        return 8 * self.word_bytes // self.bits

    @property
    def channels(self) -> int:
        """The output channels that one instruction covers."""
        return self.lanes if self.paired else self.lanes // self.pixels

    @property
    def per_register(self) -> float:
        """Multiply-adds for each register of accumulators."""
        return self.lanes * self.depth / self.registers

    @property
    def accumulator_type(self) -> str:
        return "float32" if self.x_type == "float32" else "int32"

    @property
    def word_type(self) -> str:
        return self.x_type if self.depth == 1 else f"int{8 * self.word_bytes}"

    def word(self, operands: Sequence[ir.Expr]) -> ir.Expr:
        """Up to `depth` operands in one word, the first lowest."""
        if self.depth == 1:
            return operands[0].astype(self.word_type)
        unsigned = (each.astype(f"uint{self.bits}").astype(self.word_type) for each in operands)
        shifts = (tirx.const(k * self.bits, self.word_type) for k in range(self.depth))
        return reduce(or_, (part << shift for part, shift in zip(unsigned, shifts, strict=False)))

    def place_of(self, k: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """Which word of a K block holds element `k`, and which operand of that word it is."""
        return (k // self.depth, k % self.depth) if self.words > 1 else (0, k)

    def part(self, word: ir.Expr, k: ir.Expr, dtype: str) -> ir.Expr:
        """Operand `k` of a word, widened to the accumulators' type."""
        operand = word if self.depth == 1 else (word >> (k * self.bits)).astype(dtype)
        return operand.astype(self.accumulator_type)


@cache
def float_dot(lanes: int) -> Dot:
    """A multiply-add, fused where the CPU can."""

    def emit(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        return tirx.call_llvm_pure_intrin(f"float32x{lanes}", "llvm.fmuladd", x, w, acc)

    return Dot(f"fmuladd.{32 * lanes}", lanes, "float32", "float32", emit)


@cache
def broadcast_intrinsic(dot: Dot) -> str:
    """The name of the intrinsic in which all lanes share one run of activations."""

    def word(x: tirx.Buffer, start: int) -> ir.Expr:
        run = x.vload([start], f"{dot.x_type}x{dot.depth}") if dot.depth > 1 else x.vload([start])
        return tirx.Broadcast(tirx.reinterpret(dot.word_type, run), dot.lanes)

    def words(x: tirx.Buffer) -> ir.Expr:
        return _side_by_side([word(x, n * dot.depth) for n in range(dot.words)])

    def operand(x: tirx.Buffer, _: ir.Expr, k: ir.Expr) -> ir.Expr:
        return x.vload([k]).astype(dot.accumulator_type)

    return _register("broadcast", dot, dot.words * dot.depth, dot.x_type, operand, words)


@cache
def lanewise_intrinsic(dot: Dot) -> str:
    """The name of the intrinsic in which each lane has its own word of activations."""

    def words(x: tirx.Buffer) -> ir.Expr:
        return x.vload([0], f"{dot.word_type}x{dot.lanes}")

    def operand(x: tirx.Buffer, lane: ir.Expr, k: ir.Expr) -> ir.Expr:
        return dot.part(x.vload([lane]), k, dot.x_type)

    return _register("lanewise", dot, dot.lanes, dot.word_type, operand, words)


@cache
@no_type_check
def matrix_intrinsic(dot: Dot) -> str:
    """The name of the intrinsic whose lanes are those of two pixels by `dot.channels`."""
    depth, word, x_type, n = dot.depth, dot.word_type, dot.x_type, dot.channels
    acc_type = dot.accumulator_type

    def words(x: tirx.Buffer) -> ir.Expr:
        run = f"{x_type}x{depth}" if depth > 1 else x_type
        own = [tirx.reinterpret(word, x.vload([pixel, 0], run)) for pixel in range(2)]
        if not dot.paired:
            return tirx.Shuffle(own, [0, 1])
        # With a mask that it knows, LLVM would take a shuffle, which competes with the products.
        is_first = tirx.Ramp(0, 1, 2 * n) < tirx.Broadcast(hidden_count(n), 2 * n)
        return tirx.Select(is_first, *(tirx.Broadcast(each, 2 * n) for each in own))

    def weights(w: tirx.Buffer) -> ir.Expr:
        return _side_by_side([w.vload([0], f"{word}x{n}")] * (1 + dot.paired))

    def product(x: tirx.Buffer, w: tirx.Buffer, p: ir.Expr, c: ir.Expr, k: ir.Expr) -> ir.Expr:
        return x.vload([p, k]).astype(acc_type) * dot.part(w.vload([c]), k, dot.w_type)

    @T.prim_func(s_tir=True)
    def description(
        x: T.Buffer((2, depth), x_type, offset_factor=1),
        w: T.Buffer((n,), word, offset_factor=1),
        acc: T.Buffer((2, n), acc_type, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:2, 0:n], x[0:2, 0:depth], w[0:n])
            T.writes(acc[0:2, 0:n])
            for pixel, channel, element in T.grid(2, n, depth):
                with T.sblock("update"):
                    if depth == 1:  # as in `_register`
                        p, c = T.axis.remap("SS", [pixel, channel])
                        acc[p, c] = acc[p, c] + product(x, w, p, c, 0)
                    else:
                        p, c, k = T.axis.remap("SSR", [pixel, channel, element])
                        acc[p, c] = acc[p, c] + product(x, w, p, c, k)

    @T.prim_func(s_tir=True)
    def implementation(
        x: T.Buffer((2, depth), x_type, offset_factor=1),
        w: T.Buffer((n,), word, offset_factor=1),
        acc: T.Buffer((2, n), acc_type, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:2, 0:n], x[0:2, 0:depth], w[0:n])
            T.writes(acc[0:2, 0:n])
            acc[0, T.ramp(0, 1, 2 * n)] = dot.emit(
                acc[0, T.ramp(0, 1, 2 * n)], words(x), weights(w)
            )

    name = f"qcompile.{dot.name}.matrix"
    s_tir.TensorIntrin.register(name, description, implementation, override=True)
    return name


def _side_by_side(vectors: Sequence[ir.Expr]) -> ir.Expr:
    return joined(vectors, sum(map(lane_count, vectors))) if vectors[1:] else vectors[0]


@no_type_check
def _register(
    kind: str,
    dot: Dot,
    x_size: int,
    x_type: str,
    operand: Callable[[tirx.Buffer, ir.Expr, ir.Expr], ir.Expr],
    words: Callable[[tirx.Buffer], ir.Expr],
) -> str:
    n, count, word, acc_type = dot.lanes, dot.words, dot.word_type, dot.accumulator_type
    depth = count * dot.depth

    def product(x: tirx.Buffer, w: tirx.Buffer, lane: ir.Expr, k: ir.Expr) -> ir.Expr:
        at, part = dot.place_of(k)
        return operand(x, lane, k) * dot.part(w.vload([at, lane]), part, dot.w_type)

    def weights(w: tirx.Buffer) -> ir.Expr:
        return _side_by_side([w.vload([at, 0], f"{word}x{n}") for at in range(count)])

    @T.prim_func(s_tir=True)
    def description(
        x: T.Buffer((x_size,), x_type, offset_factor=1),
        w: T.Buffer((count, n), word, offset_factor=1),
        acc: T.Buffer((n,), acc_type, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:n], x[0:x_size], w[0:count, 0:n])
            T.writes(acc[0:n])
            for lane, element in T.grid(n, depth):
                with T.sblock("update"):
                    # A schedule drops a reduction axis of extent 1 from the block that it matches.
                    if depth == 1:
                        i = T.axis.spatial(n, lane)
                        acc[i] = acc[i] + product(x, w, i, 0)
                    else:
                        i, k = T.axis.remap("SR", [lane, element])
                        acc[i] = acc[i] + product(x, w, i, k)

    @T.prim_func(s_tir=True)
    def implementation(
        x: T.Buffer((x_size,), x_type, offset_factor=1),
        w: T.Buffer((count, n), word, offset_factor=1),
        acc: T.Buffer((n,), acc_type, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:n], x[0:x_size], w[0:count, 0:n])
            T.writes(acc[0:n])
            # One expression, since a named temporary would be allocated.
            acc[T.ramp(0, 1, n)] = dot.emit(acc[T.ramp(0, 1, n)], words(x), weights(w))

    name = f"qcompile.{dot.name}.{kind}"
    s_tir.TensorIntrin.register(name, description, implementation, override=True)
    return name
