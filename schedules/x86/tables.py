"""Looking bytes up in a table of 256 with the byte shuffle, which holds 16 entries at a time."""

import math

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.schedules.vectors import table_codes

_SHUFFLES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
_ROW = 16


def shuffle_bytes(byte: ir.Expr, source: ir.Expr, lanes: int) -> ir.Expr:
    """The `byte` of lane `source` among the 16 around this one, or 0 if that is negative.

    Its loop must become vectors of exactly `lanes`.
    """
    return tirx.call_llvm_pure_intrin(str(byte.ty), f"llvm.x86.{_SHUFFLES[lanes]}", byte, source)


def shuffle_tables(vector_bytes: int) -> tvm.transform.Pass:
    """The pass over vectorized code, for registers of that size."""

    def replace(load: ir.TensorLoad) -> ir.Expr:
        codes = table_codes(load)
        if codes is None or not _ROW // 2 <= codes.ty.dtype.lanes <= vector_bytes:
            return load
        return _look_up(load, codes)

    @tirx.transform.prim_func_pass(opt_level=0, name="ShuffleTables")
    def run(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, [(ir.TensorLoad, replace)]))

    return run


def _look_up(load: ir.TensorLoad, codes: ir.Expr) -> ir.Expr:
    count = codes.ty.dtype.lanes
    size = max(_ROW, 2 ** math.ceil(math.log2(count)))
    dtype = f"{load.source.dtype}x{size}"

    def repeated(vector: ir.Expr, length: int) -> ir.Expr:
        return tirx.Shuffle([vector] * math.ceil(size / length), list(range(size)))

    def bits(mask: int) -> ir.Expr:
        return repeated(codes, count) & tirx.Broadcast(tirx.const(mask, "uint8"), size)

    def choose(start: int, length: int) -> ir.Expr:
        if length == _ROW:
            row = tirx.BufferLoad(load.source, [tirx.Ramp(start, 1, _ROW)])
            shuffle = f"llvm.x86.{_SHUFFLES[size]}"
            return tirx.call_llvm_pure_intrin(dtype, shuffle, repeated(row, _ROW), bits(_ROW - 1))
        half = length // 2
        lower = tirx.EQ(bits(half), tirx.Broadcast(tirx.const(0, "uint8"), size))
        return tirx.Select(lower, choose(start, half), choose(start + half, half))

    return tirx.Shuffle([choose(0, 256)], list(range(count)))
