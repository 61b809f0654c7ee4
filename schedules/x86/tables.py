"""Looking values up in a table of 256 that is held in registers.

The byte shuffle holds 16 entries at a time. AVX-512's permutation of 16-bit words holds 128.
Its permutations also serve tables whose entries have 16 or 32 bits.
"""

import math
from functools import partial

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.ops.rounding import let
from qcompile.schedules.tir.vectors import joined, lane_count, pieces, table_indices

_SHUFFLES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
_ROW = 16
_WORDS = 32  # in a register of AVX-512
WIDE_ENTRIES = 16, 32


def has_wide_tables(vector_bytes: int) -> bool:
    """Whether lookups of `WIDE_ENTRIES` bits stay in registers. Narrower ones lose to loads."""
    return vector_bytes == 2 * _WORDS


def shuffle_bytes(byte: ir.Expr, source: ir.Expr, lanes: int) -> ir.Expr:
    """The `byte` of lane `source` among the 16 around this one, or 0 if that is negative.

    Its loop must become vectors of exactly `lanes`.
    """
    return tirx.call_llvm_pure_intrin(str(byte.ty), f"llvm.x86.{_SHUFFLES[lanes]}", byte, source)


def shuffle_tables(vector_bytes: int) -> tvm.transform.Pass:
    """The pass over vectorized code, for registers of that size."""

    def replace(load: ir.TensorLoad) -> ir.Expr:
        for bits in WIDE_ENTRIES if has_wide_tables(vector_bytes) else ():
            if (indices := table_indices(load, bits)) is not None:
                return let(indices, partial(_wide_entries, load.source))
        indices = table_indices(load)
        if indices is None or not _ROW // 4 <= lane_count(indices) <= vector_bytes:
            return load
        look_up = _by_words if vector_bytes == 2 * _WORDS else _by_rows
        return let(indices, lambda named: joined([look_up(load.source, named)], lane_count(load)))

    @tirx.transform.prim_func_pass(opt_level=0, name="ShuffleTables")
    def run(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, [(ir.TensorLoad, replace)]))

    return run


def _all(number: int, dtype: str, lanes: int) -> ir.Expr:
    return tirx.Broadcast(tirx.const(number, dtype), lanes)


def _shuffle(entries: ir.Expr, positions: ir.Expr) -> ir.Expr:
    name = f"llvm.x86.{_SHUFFLES[lane_count(entries)]}"
    return tirx.call_llvm_pure_intrin(str(entries.ty), name, entries, positions)


def _by_rows(table: tirx.Buffer, indices: ir.Expr) -> ir.Expr:
    """An index's low four bits pick from every row, and each further bit between two halves."""
    size = max(_ROW, 2 ** math.ceil(math.log2(lane_count(indices))))

    def bits(mask: int) -> ir.Expr:
        return pieces(indices, size)[0] & _all(mask, "uint8", size)

    def choose(start: int, length: int) -> ir.Expr:
        if length == _ROW:
            row = tirx.BufferLoad(table, [tirx.Ramp(start, 1, _ROW)])
            return _shuffle(pieces(row, size)[0], bits(_ROW - 1))
        half = length // 2
        lower = tirx.EQ(bits(half), _all(0, "uint8", size))
        return tirx.Select(lower, choose(start, half), choose(start + half, half))

    return choose(0, 256)


def _wide_entries(table: tirx.Buffer, indices: ir.Expr) -> ir.Expr:
    """An index's low bits pick from each pair of registers, and each further bit between halves."""
    bits = table.dtype.bits
    lanes, dtype = 16 * _WORDS // bits, f"uint{bits}"
    name, vector = (
        f"llvm.x86.avx512.vpermi2var.{'hi' if bits == 16 else 'd'}.512",
        f"{dtype}x{lanes}",
    )

    def choose(start: int, length: int, held: ir.Expr) -> ir.Expr:
        half = length // 2
        if half == lanes:
            rows = (tirx.BufferLoad(table, [tirx.Ramp(start + at, 1, lanes)]) for at in (0, half))
            first, second = (tirx.reinterpret(vector, row) for row in rows)
            return tirx.call_llvm_pure_intrin(vector, name, first, held, second)
        lower = tirx.EQ(held & _all(half, dtype, lanes), _all(0, dtype, lanes))
        return tirx.Select(lower, choose(start, half, held), choose(start + half, half, held))

    found = [choose(0, 256, part.astype(vector)) for part in pieces(indices, lanes)]
    count = lane_count(indices)
    return tirx.reinterpret(f"{table.dtype}x{count}", joined(found, count))


def _by_words(table: tirx.Buffer, indices: ir.Expr) -> ir.Expr:
    """An index's high seven bits pick a pair of entries, and its lowest bit one of those."""
    size, words = 2 * _WORDS, f"uint16x{_WORDS}"
    rows = (tirx.BufferLoad(table, [tirx.Ramp(at, 1, size)]) for at in range(0, 256, size))
    a, b, c, d = (tirx.reinterpret(words, row) for row in rows)

    def word(number: int) -> ir.Expr:
        return _all(number, "uint16", _WORDS)

    def pairs(held: ir.Expr, shift: int) -> ir.Expr:
        name, positions = "llvm.x86.avx512.vpermi2var.hi.512", held >> word(shift + 1)
        low, high = (
            tirx.call_llvm_pure_intrin(words, name, first, positions, second)
            for first, second in ((a, b), (c, d))
        )
        return tirx.Select(tirx.EQ(held & word(128 << shift), word(0)), low, high)

    if lane_count(indices) <= _WORDS:
        held = pieces(indices, _WORDS)[0].astype(words)
        return (pairs(held, 0) >> ((held & word(1)) << word(3))).astype(f"{table.dtype}x{_WORDS}")
    indices = pieces(indices, size)[0]
    starts = tirx.Ramp(0, 1, size).astype(str(indices.ty)) & _all(_ROW - 2, "uint8", size)
    positions = starts | indices & _all(1, "uint8", size)
    even, odd = (
        _shuffle(tirx.reinterpret(f"{table.dtype}x{size}", found), positions)
        for found in (pairs(tirx.reinterpret(words, indices), shift) for shift in (0, 8))
    )
    return tirx.Shuffle([even, odd], [lane + lane % 2 * size for lane in range(size)])
