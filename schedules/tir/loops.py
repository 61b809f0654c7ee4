"""Scheduling helpers and index arithmetic that the rules share."""

import math
from typing import Any, TypeVar

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from qcompile.graph import Dim, Shape
from qcompile.graph.dim_expressions import extent_from, extents_in
from qcompile.ops.registry import CUTS
from qcompile.ops.rounding import f32, fenced

_Size = TypeVar("_Size", int, Dim)
_MANY_CONSTANTS = 10


def round_up(size: _Size, multiple: int) -> _Size:
    return (size + multiple - 1) // multiple * multiple


def power_of_two(most: int) -> int:
    """The largest power of two that does not exceed `most`."""
    return 1 << most.bit_length() - 1


def hidden_count(count: int) -> ir.Expr:
    """A trip count that LLVM cannot see, so that it does not unroll the loop.

    It would interleave the copies of a long body, and spill them. TVM has no pragma against that.
    """
    return fenced(f32(count)).astype("int32")


def has_long_polynomial(statement: tirx.Stmt) -> bool:
    """Whether it has so many float constants that they alone take a third of the registers."""
    found: list[tirx.FloatImm] = []
    tvm_ffi.structural_walk(statement, [(tirx.FloatImm, found.append)])
    return len({number.value for number in found}) >= _MANY_CONSTANTS


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def unravel(flat: ir.Expr, shape: Shape) -> list[ir.Expr]:
    """The index of the element at row-major position `flat`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    total = math.prod(shape)
    return [
        flat // stride if stride * extent == total else flat // stride % extent
        for stride, extent in zip(strides, shape, strict=True)
    ]


def extent_of(sch: s_tir.Schedule, loop: LoopRV) -> Any:
    """An `Extent`."""
    return extent_from(sch.get(loop).extent)


def decompose(sch: s_tir.Schedule, block: SBlockRV, loop: LoopRV) -> SBlockRV:
    """`decompose_reduction`, after which the update no longer claims to read the initial values."""
    first = sch.get(block).init.value
    start = sch.decompose_reduction(block, loop)
    if isinstance(first, ir.TensorLoad):
        reads = [region.source for region in sch.get(block).reads]
        sch.unsafe_hide_buffer_access(block, "read", [reads.index(first.source)])
    return start


def cuts_of(sch: s_tir.Schedule, block: SBlockRV, axis: int) -> list[Any]:
    """The positions along `axis` where a block's expression changes, as where padding starts."""
    body = sch.get(block)
    rank = len(body.writes[0].region)
    cuts = extents_in(body.annotations.get(CUTS, "[]"))
    return [
        position
        for along, position in zip(cuts[::2], cuts[1::2], strict=True)
        if along % rank == axis % rank
    ]
