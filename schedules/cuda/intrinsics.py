"""A thread's instructions on words. The functions named are CUDA's, or in codegen/c/cuda/."""

from functools import cache
from typing import no_type_check

from tvm import ir, s_tir, tirx
from tvm.script import tirx as T

from qcompile.schedules.core.dot import Dot

PIECE = 16  # bytes in a *piece*: the widest load, and the depth of a tensor core's tile
WORDS = PIECE // 4
TOP_BITS = 0x80808080 - 2**32  # flipping these takes 128 off each unsigned byte of a word


def _pure(name: str, *arguments: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("int32", name, *arguments)


DP4A = Dot("dp4a", 1, "int8", "int8", lambda acc, x, w: _pure("__dp4a", x, w, acc))


def word_at(element: ir.Expr) -> ir.Expr:
    """The word that starts at an element of a tensor, whose address must be a multiple of four."""
    return _pure("load_word", element)


def product(x: ir.Expr, w: ir.Expr, k: ir.Expr) -> ir.Expr:
    """The product of the signed bytes at position `k` in two words."""
    return DP4A.part(x, k, "int8") * DP4A.part(w, k, "int8")


def register(name: str, description: tirx.PrimFunc, implementation: tirx.PrimFunc) -> str:
    s_tir.TensorIntrin.register(f"qcompile.cuda.{name}", description, implementation, override=True)
    return f"qcompile.cuda.{name}"


@cache
@no_type_check
def dp4a() -> str:
    @T.prim_func(s_tir=True)
    def description(
        x: T.Buffer((1,), "int32", scope="local", offset_factor=1),
        w: T.Buffer((1,), "int32", scope="local", offset_factor=1),
        acc: T.Buffer((1,), "int32", scope="local", offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0], x[0], w[0])
            T.writes(acc[0])
            for element in range(4):
                with T.sblock("update"):
                    k = T.axis.reduce(4, element)
                    acc[0] = acc[0] + product(x[0], w[0], k)

    @T.prim_func(s_tir=True)
    def implementation(
        x: T.Buffer((1,), "int32", scope="local", offset_factor=1),
        w: T.Buffer((1,), "int32", scope="local", offset_factor=1),
        acc: T.Buffer((1,), "int32", scope="local", offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0], x[0], w[0])
            T.writes(acc[0])
            acc[0] = DP4A.emit(acc[0], x[0], w[0])

    return register("dp4a", description, implementation)
