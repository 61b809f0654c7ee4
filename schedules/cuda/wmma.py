"""The tensor cores' instructions as tensor intrinsics. Tiles of operands are contiguous.

A tensor in one of these scopes is spread over the registers of a warp.
"""

from functools import cache
from typing import no_type_check

from tvm.script import tirx as T

from qcompile.schedules.cuda.intrinsics import WORDS, product, register

TILE = 16  # the rows and the columns of one wmma
LEFT, RIGHT, ACCUMULATORS = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"

# The width of a tile in words, and the scopes that it comes from and goes to.
_MOVES = {
    "load_left_tile": (WORDS, "shared", LEFT),
    "load_right_tile": (WORDS, "shared", RIGHT),
    "store_tile": (TILE, ACCUMULATORS, "shared"),
}


@cache
@no_type_check
def move(function: str, *stride: int) -> str:
    """`store_tile` takes the words from one row to the next in shared memory."""
    width, origin, destination = _MOVES[function]

    @T.prim_func(s_tir=True)
    def description(
        tile: T.Buffer((TILE, width), "int32", scope=origin, offset_factor=1),
        copy: T.Buffer((TILE, width), "int32", scope=destination, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(tile[0:TILE, 0:width])
            T.writes(copy[0:TILE, 0:width])
            for line, word in T.grid(TILE, width):
                with T.sblock("move"):
                    i, j = T.axis.remap("SS", [line, word])
                    copy[i, j] = tile[i, j]

    @T.prim_func(s_tir=True)
    def implementation(
        tile: T.Buffer((TILE, width), "int32", scope=origin, offset_factor=1),
        copy: T.Buffer((TILE, width), "int32", scope=destination, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(tile[0:TILE, 0:width])
            T.writes(copy[0:TILE, 0:width])
            T.evaluate(T.call_extern("int32", function, copy[0, 0], tile[0, 0], *stride))

    return register(".".join(map(str, (function, *stride))), description, implementation)


@cache
@no_type_check
def clear() -> str:
    @T.prim_func(s_tir=True)
    def description(
        acc: T.Buffer((TILE, TILE), "int32", scope=ACCUMULATORS, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads()
            T.writes(acc[0:TILE, 0:TILE])
            for row, column in T.grid(TILE, TILE):
                with T.sblock("clear"):
                    i, j = T.axis.remap("SS", [row, column])
                    acc[i, j] = 0

    @T.prim_func(s_tir=True)
    def implementation(
        acc: T.Buffer((TILE, TILE), "int32", scope=ACCUMULATORS, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads()
            T.writes(acc[0:TILE, 0:TILE])
            T.evaluate(T.call_extern("int32", "clear_tile", acc[0, 0]))

    return register("clear_tile", description, implementation)


@cache
@no_type_check
def multiply() -> str:
    @T.prim_func(s_tir=True)
    def description(
        x: T.Buffer((TILE, WORDS), "int32", scope=LEFT, offset_factor=1),
        w: T.Buffer((TILE, WORDS), "int32", scope=RIGHT, offset_factor=1),
        acc: T.Buffer((TILE, TILE), "int32", scope=ACCUMULATORS, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:TILE, 0:TILE], x[0:TILE, 0:WORDS], w[0:TILE, 0:WORDS])
            T.writes(acc[0:TILE, 0:TILE])
            for row, column, word, element in T.grid(TILE, TILE, WORDS, 4):
                with T.sblock("update"):
                    i, j, n, k = T.axis.remap("SSRR", [row, column, word, element])
                    acc[i, j] = acc[i, j] + product(x[i, n], w[j, n], k)

    @T.prim_func(s_tir=True)
    def implementation(
        x: T.Buffer((TILE, WORDS), "int32", scope=LEFT, offset_factor=1),
        w: T.Buffer((TILE, WORDS), "int32", scope=RIGHT, offset_factor=1),
        acc: T.Buffer((TILE, TILE), "int32", scope=ACCUMULATORS, offset_factor=1),
    ) -> None:
        with T.sblock("root"):
            T.reads(acc[0:TILE, 0:TILE], x[0:TILE, 0:WORDS], w[0:TILE, 0:WORDS])
            T.writes(acc[0:TILE, 0:TILE])
            T.evaluate(T.call_extern("int32", "multiply_tiles", acc[0, 0], x[0, 0], w[0, 0]))

    return register("multiply_tiles", description, implementation)
