"""A dot-product instruction as data, and the tensor intrinsics that follow from it.

Every such instruction works on 32-bit words: a word holds `depth` operands, and each lane adds the
products of one word of activations and one word of weights to its sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

import numpy as np
from tvm import ir, s_tir, tirx
from tvm.script import tirx as T


@dataclass(frozen=True)
class Dot:
    name: str
    lanes: int
    x_type: str
    w_type: str
    emit: Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr]  # vectors of sums, x words and w words
    temporaries: int = 0  # registers that it needs besides its operands

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.x_type).itemsize

    @property
    def depth(self) -> int:
        return 32 // self.bits

    @property
    def word_type(self) -> str:
        """The type of a word, and of a sum."""
        return "float32" if self.x_type == "float32" else "int32"

    def word(self, operands: Sequence[ir.Expr]) -> ir.Expr:
        """Up to `depth` operands in one word, the first lowest."""
        if self.depth == 1:
            return operands[0]
        unsigned = (operand.astype(f"uint{self.bits}").astype("int32") for operand in operands)
        return reduce(or_, (part << (k * self.bits) for k, part in enumerate(unsigned)))

    def part(self, word: ir.Expr, k: ir.Expr, dtype: str) -> ir.Expr:
        """Operand `k` of a word, widened to the type of a sum."""
        return word if self.depth == 1 else (word >> (k * self.bits)).astype(dtype).astype("int32")


@cache
def float_dot(lanes: int) -> Dot:
    """A multiply-add, fused where the CPU can."""

    def emit(sums: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        return tirx.call_llvm_pure_intrin(f"float32x{lanes}", "llvm.fmuladd", x, w, sums)

    return Dot(f"fmuladd.{32 * lanes}", lanes, "float32", "float32", emit)


@cache
def broadcast_intrinsic(dot: Dot) -> str:
    """The name of the intrinsic in which all lanes share one run of `depth` activations."""
    n, depth, x_type, word = dot.lanes, dot.depth, dot.x_type, dot.word_type

    def run(x: tirx.Buffer) -> ir.Expr:
        return x[0] if depth == 1 else tirx.reinterpret(word, x.vload([0], f"{x_type}x{depth}"))

    @T.prim_func(s_tir=True)
    def meaning(
        x: T.Buffer((depth,), x_type, offset_factor=1),  # type: ignore[valid-type]
        w: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        sums: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
    ) -> None:
        with T.sblock("root"):
            T.reads(sums[0:n], x[0:depth], w[0:n])
            T.writes(sums[0:n])
            for lane, term in T.grid(n, depth):
                with T.sblock("update"):
                    i, k = T.axis.remap("SR", [lane, term])
                    sums[i] = sums[i] + x[k].astype(word) * dot.part(w[i], k, dot.w_type)

    @T.prim_func(s_tir=True)
    def code(
        x: T.Buffer((depth,), x_type, offset_factor=1),  # type: ignore[valid-type]
        w: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        sums: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
    ) -> None:
        with T.sblock("root"):
            T.reads(sums[0:n], x[0:depth], w[0:n])
            T.writes(sums[0:n])
            # One expression, since a named temporary would be allocated.
            sums[T.ramp(0, 1, n)] = dot.emit(
                sums[T.ramp(0, 1, n)], T.Broadcast(run(x), n), w[T.ramp(0, 1, n)]
            )

    return _register(f"{dot.name}.broadcast", meaning, code)


@cache
def lanewise_intrinsic(dot: Dot) -> str:
    """The name of the intrinsic in which each lane has its own word of activations."""
    n, depth, word = dot.lanes, dot.depth, dot.word_type

    @T.prim_func(s_tir=True)
    def meaning(
        x: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        w: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        sums: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
    ) -> None:
        with T.sblock("root"):
            T.reads(sums[0:n], x[0:n], w[0:n])
            T.writes(sums[0:n])
            for lane, term in T.grid(n, depth):
                with T.sblock("update"):
                    i, k = T.axis.remap("SR", [lane, term])
                    sums[i] = sums[i] + dot.part(x[i], k, dot.x_type) * dot.part(
                        w[i], k, dot.w_type
                    )

    @T.prim_func(s_tir=True)
    def code(
        x: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        w: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
        sums: T.Buffer((n,), word, offset_factor=1),  # type: ignore[valid-type]
    ) -> None:
        with T.sblock("root"):
            T.reads(sums[0:n], x[0:n], w[0:n])
            T.writes(sums[0:n])
            sums[T.ramp(0, 1, n)] = dot.emit(
                sums[T.ramp(0, 1, n)], x[T.ramp(0, 1, n)], w[T.ramp(0, 1, n)]
            )

    return _register(f"{dot.name}.lanewise", meaning, code)


def _register(name: str, meaning: tirx.PrimFunc, code: tirx.PrimFunc) -> str:
    s_tir.TensorIntrin.register(f"qcompile.{name}", meaning, code, override=True)
    return f"qcompile.{name}"
