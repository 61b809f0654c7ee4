"""Patterns in vectorized code, and pieces for the passes that replace them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.target.codegen import llvm_lookup_intrinsic_id

from qcompile.graph.dim_expressions import extent_from


def peephole(
    name: str, kind: type, replace: Callable[[Any], ir.Expr], order: str = "pre"
) -> tvm.transform.Pass:
    """The pass that offers each node of that kind to `replace`, by default outermost first."""

    @tirx.transform.prim_func_pass(opt_level=0, name=name)
    def run(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
        body = tvm_ffi.structural_map(function.body, [(kind, replace)], order=order)
        return function.with_body(body)

    return run


def element_of(value: ir.Expr) -> str:
    return str(value.ty).partition("x")[0]


def lane_count(value: ir.Expr) -> int:
    return int(value.ty.dtype.lanes)


def is_all(vector: ir.Expr, number: int) -> bool:
    """Whether every lane is that constant."""
    lane = vector.value if isinstance(vector, tirx.Broadcast) else None
    return isinstance(lane, tirx.IntImm) and int(lane) == number


def pieces(vector: ir.Expr, size: int) -> list[ir.Expr]:
    """`vector` in runs of `size` lanes. Its first lanes fill up the last run."""
    count = lane_count(vector)
    runs = (range(start, start + size) for start in range(0, count, size))
    copies = [vector] * math.ceil(size / count)
    return [tirx.Shuffle(copies, [lane % count for lane in run]) for run in runs]


def joined(vectors: Sequence[ir.Expr], count: int) -> ir.Expr:
    """The first `count` lanes of `vectors`, side by side."""
    return tirx.Shuffle(list(vectors), list(range(count)))


def saturated(cast: tirx.Cast) -> ir.Expr | None:
    """x, if `cast` is the byte max(min(x, highest), lowest) of an int32 vector."""
    if element_of(cast) not in ("uint8", "int8") or element_of(cast.value) != "int32":
        return None
    limits, value = np.iinfo(element_of(cast)), cast.value
    for kind, limit in (tirx.Max, limits.min), (tirx.Min, limits.max):
        if not isinstance(value, kind) or not is_all(value.b, limit):
            return None
        value = value.a
    return value


def split_byte_offset(value: ir.Expr) -> tuple[ir.Expr, ir.Expr | None]:
    """x and z, if `value` is x plus one byte z in all lanes, which can wait until x is int16."""
    if isinstance(value, tirx.Add) and isinstance(value.b, tirx.Broadcast):
        offset = value.b.value
        if isinstance(offset, tirx.Cast) and str(offset.value.ty) in ("uint8", "int8"):
            return value.a, offset.value.astype("int16")
    return value, None


def saturating_sum(vector: ir.Expr, offset: ir.Expr) -> ir.Expr:
    offsets = tirx.Broadcast(offset, lane_count(vector))
    return tirx.call_llvm_pure_intrin(str(vector.ty), "llvm.sadd.sat", vector, offsets)


def calls_llvm(call: ir.Call, name: str) -> bool:
    is_intrinsic = call.op.name.endswith("call_llvm_pure_intrin")
    return is_intrinsic and int(call.args[0]) == llvm_lookup_intrinsic_id(f"llvm.{name}")


def table_indices(load: ir.TensorLoad, bits: int = 8) -> ir.Expr | None:
    """The vector of bytes that indexes a LUT of 256 such entries, or None for any other load."""
    table, index = load.source, load.indices[0]
    if table.dtype.bits != bits or [extent_from(extent) for extent in table.shape] != [256]:
        return None
    if not isinstance(index, tirx.Cast) or not str(index.value.ty).startswith("uint8x"):
        return None
    return index.value
