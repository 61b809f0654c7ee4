"""The dot-product instructions of x86-64.

`vpmaddubsw`, which other runtimes use where there is no VNNI, is absent: its 16-bit sums saturate.
"""

from tvm import ir, tirx

from qcompile.schedules.dot import Dot


def _call(name: str, lanes: int, *operands: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", f"llvm.x86.{name}", *operands)


def _vnni(mnemonic: str, bits: int, x_type: str, w_type: str, parts: str) -> Dot:
    def emit(sums: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        operands = tirx.reinterpret(parts, x), tirx.reinterpret(parts, w)
        return _call(f"avx512.{mnemonic}.{bits}", bits // 32, sums, *operands)

    return Dot(f"{mnemonic}.{bits}", bits // 32, x_type, w_type, emit)


def _pmaddwd(name: str, lanes: int, extension: str) -> Dot:
    def emit(sums: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        operands = (tirx.reinterpret(f"int16x{2 * lanes}", words) for words in (x, w))
        return sums + _call(f"{extension}.pmadd.wd", lanes, *operands)

    return Dot(name, lanes, "int16", "int16", emit, temporaries=1)


DOTS = (
    _vnni("vpdpbusd", 512, "uint8", "int8", "int8x64"),
    _vnni("vpdpwssd", 512, "int16", "int16", "int16x32"),
    _vnni("vpdpbusd", 256, "uint8", "int8", "int8x32"),
    _vnni("vpdpwssd", 256, "int16", "int16", "int16x16"),
    _pmaddwd("vpmaddwd.256", 8, "avx2"),
    _pmaddwd("pmaddwd.128", 4, "sse2"),
)
