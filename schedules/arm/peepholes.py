"""NEON instructions for patterns in vectorized code that LLVM leaves long, or scalar."""

from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import tvm
from tvm import ir, tirx

from qcompile.ops.rounding import let, nearest_int32
from qcompile.schedules.tir.vectors import (
    calls_llvm,
    element_of,
    is_all,
    joined,
    lane_count,
    peephole,
    pieces,
    saturated,
    saturating_sum,
    split_byte_offset,
    table_indices,
)


@dataclass(frozen=True)
class Neon:
    """One architecture's names for the intrinsics."""

    prefix: str
    narrow: str
    narrow_to_unsigned: str
    doubled_high_half: str
    look_up: str  # LUT in four registers; a lane whose index is beyond them gets 0
    table_lanes: int

    def call(self, name: str, dtype: str, *operands: ir.Expr) -> ir.Expr:
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.{self.prefix}.neon.{name}", *operands)


AARCH64 = Neon("aarch64", "sqxtn", "sqxtun", "sqdmulh", "tbl4", 16)
ARMV7 = Neon("arm", "vqmovns", "vqmovnsu", "vqdmulh", "vtbl4", 8)


def peepholes(neon: Neon) -> list[tvm.transform.Pass]:
    return [
        peephole("NarrowSaturations", tirx.Cast, partial(_narrow, neon)),
        peephole("MultiplyHighHalves", tirx.Cast, partial(_high_half, neon)),
        peephole("LookUpInRegisters", ir.TensorLoad, partial(_look_up, neon)),
    ]


def _narrow(neon: Neon, cast: tirx.Cast) -> ir.Expr:
    """Saturates to bytes by way of int16, where LLVM would clamp and then narrow."""
    value, dtype = saturated(cast), element_of(cast)
    if value is None:
        return cast
    value, offset = split_byte_offset(value)
    count, last = lane_count(cast), neon.narrow_to_unsigned if dtype == "uint8" else neon.narrow

    def to_halves(wide: ir.Expr) -> ir.Expr:
        parts = [neon.call(neon.narrow, "int16x4", part) for part in pieces(wide, 4)]
        halves = joined(parts, count)
        return halves if offset is None else saturating_sum(halves, offset)

    def to_bytes(halves: ir.Expr) -> ir.Expr:
        return joined([neon.call(last, f"{dtype}x8", part) for part in pieces(halves, 8)], count)

    return let(let(value, to_halves), to_bytes)


def _convert(call: ir.Call) -> ir.Expr:
    """Rounds to int32 in one instruction, where LLVM would round and then convert."""
    if not calls_llvm(call, "lrint") or lane_count(call) == 1:
        return call

    def converted(scaled: ir.Expr) -> ir.Expr:
        parts = [AARCH64.call("fcvtns", "int32x4", part) for part in pieces(scaled, 4)]
        return joined(parts, lane_count(call))

    return let(call.args[-1], converted)


def _round_by_adding(call: ir.Call) -> ir.Expr:
    """Rounds by adding a constant, since ARMv7's vectors convert only toward zero."""
    return nearest_int32(call.args[-1]) if calls_llvm(call, "lrint") else call


round_by_converting = peephole("RoundByConverting", ir.Call, _convert)
round_by_adding = peephole("RoundByAdding", ir.Call, _round_by_adding)


def _widened(value: ir.Expr, dtype: str) -> ir.Expr | None:
    """The vector of `dtype` that `value` is a cast of."""
    if isinstance(value, tirx.Broadcast):
        lane = value.value
        narrow = lane.astype(dtype) if isinstance(lane, tirx.IntImm) else _widened(lane, dtype)
        return None if narrow is None else tirx.Broadcast(narrow, value.lanes)
    is_cast = isinstance(value, tirx.Cast) and element_of(value.value) == dtype
    return value.value if is_cast else None


def _high_half(neon: Neon, cast: tirx.Cast) -> ir.Expr:
    """`requantize_fixed`'s (x << 2) * multiplier >> 32, whose x is too small to overflow."""
    shift = cast.value
    if element_of(cast) != "int32" or not isinstance(shift, tirx.RShift):
        return cast
    if not is_all(shift.b, 32) or not isinstance(shift.a, tirx.Mul):
        return cast
    x, multiplier = _widened(shift.a.a, "int32"), _widened(shift.a.b, "int32")
    if multiplier is None or not isinstance(x, tirx.LShift) or not is_all(x.b, 2):
        return cast

    def product(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        pairs = zip(pieces(a + a, 4), pieces(b, 4), strict=True)
        parts = [neon.call(neon.doubled_high_half, "int32x4", *pair) for pair in pairs]
        return joined(parts, lane_count(cast))

    return let(x.a, lambda a: let(multiplier, partial(product, a)))


def _look_up(neon: Neon, load: ir.TensorLoad) -> ir.Expr:
    indices, size = table_indices(load), neon.table_lanes
    if indices is None:
        return load

    def entries(part: ir.Expr) -> ir.Expr:
        found = []
        for start in range(0, 256, 4 * size):
            rows = (tirx.Ramp(start + n * size, 1, size) for n in range(4))
            table = [tirx.BufferLoad(load.source, [row]) for row in rows]
            # Flipping the bits of `start` leaves only this part's indices in range.
            index = part ^ tirx.Broadcast(tirx.const(start, "uint8"), size)
            found.append(neon.call(neon.look_up, str(table[0].ty), *table, index))
        return reduce(or_, found)

    return let(indices, lambda each: joined([*map(entries, pieces(each, size))], lane_count(load)))
