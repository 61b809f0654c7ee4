"""The dot-product instructions of ARM."""

from dataclasses import replace
from functools import partial, reduce
from operator import add

from tvm import ir, tirx

from qcompile.ops.rounding import let
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.tir.vectors import joined, pieces


def _call(name: str, dtype: str, *operands: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


def _bytes(words: ir.Expr, count: int) -> ir.Expr:
    return tirx.reinterpret(f"int8x{count}", words)


def _widening(product: str, acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Multiplies int16 into two registers of accumulators, as an in-order core stalls on loads."""
    halves = zip(pieces(w, 4), pieces(x, 4), strict=True)
    return acc + joined([_call(product, "int32x4", *half) for half in halves], 8)


def _pairs(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Twice as fast as `smlal` on a core that multiplies in one unit and adds in another."""
    products = _call("aarch64.neon.smull", "int16x8", _bytes(w, 8), _bytes(x, 8))
    return acc + _call("aarch64.neon.saddlp", "int32x4", products)


def _pairs_of_pairs(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Adds two products in int16, which halves the adder's work. -128 by -128 would overflow."""
    operands = zip(pieces(w, 4), pieces(x, 4), strict=True)
    first, second = (
        _call("aarch64.neon.smull", "int16x8", _bytes(a, 8), _bytes(b, 8)) for a, b in operands
    )
    return acc + _call("aarch64.neon.saddlp", "int32x4", first + second)


def _sdot(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Works on two registers, so that a depthwise layer has whole half-registers to zip."""
    halves = (
        _call("aarch64.neon.sdot", "int32x4", total, _bytes(a, 16), _bytes(b, 16))
        for total, a, b in zip(pieces(acc, 4), pieces(w, 4), pieces(x, 4), strict=True)
    )
    return joined(list(halves), 8)


def _matrix(name: str, x_type: str) -> Dot:
    def emit(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        return _call(f"aarch64.neon.{name}", "int32x4", acc, _bytes(x, 16), _bytes(w, 16))

    return Dot(name, 4, x_type, "int8", emit, word_bytes=8, pixels=2, held_words=2, shuffles=True)


def _nibbles(add_pairs: str, acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Adds the products of all words in int16, and only then each channel's four lanes."""
    operands = zip(pieces(x, 4), pieces(w, 4), strict=True)
    wide = ([_bytes(words, 16).astype("int16x16") for words in pair] for pair in operands)

    def of_channels(total: ir.Expr) -> ir.Expr:
        pairs = [_call(add_pairs, "int32x4", half) for half in pieces(total, 8)]
        return tirx.Shuffle(pairs, [0, 2, 4, 6]) + tirx.Shuffle(pairs, [1, 3, 5, 7])

    return acc + let(reduce(add, (a * b for a, b in wide)), of_channels)


def _nibble_dot(name: str, add_pairs: str) -> Dot:
    return Dot(name, 4, "int8", "int8", partial(_nibbles, add_pairs), words=8, int16_products=8)


_smlal = partial(_widening, "aarch64.neon.smull")
_vmlal = partial(_widening, "arm.neon.vmulls")

_SMULL = Dot(
    "smull+sadalp", 4, "int8", "int8", _pairs, 3, word_bytes=2, held_words=4, shuffles=True
)
# A tile of 2x16 keeps the multiplier busy. In a larger one LLVM spills the products.
_SMULL_SMLAL = replace(
    _SMULL, name="smull+smlal+sadalp", emit=_pairs_of_pairs, temporaries=16, words=2
)

# The temporaries leave LLVM's scheduler the room that it needs not to spill.
DOTS = (
    _matrix("smmla", "int8"),
    _matrix("usmmla", "uint8"),
    Dot("sdot", 8, "int8", "int8", _sdot, temporaries=2, registers=2, held_words=4),
    replace(_SMULL, symmetric=_SMULL_SMLAL),
    Dot("smlal", 8, "int16", "int16", _smlal, registers=2, word_bytes=2, held_words=8),
    Dot("vmlal", 8, "int16", "int16", _vmlal, 1, registers=2, word_bytes=2, held_words=4),
)

# For 4-bit weights, by architecture. Any NEON has them, so no profile names them.
NIBBLE_DOTS = {
    "aarch64": _nibble_dot("smlal.8h", "aarch64.neon.saddlp"),
    "armv7": _nibble_dot("vmlal.s8", "arm.neon.vpaddls"),
}
