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


def _vpmaddwd(sums: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    operands = tirx.reinterpret("int16x16", x), tirx.reinterpret("int16x16", w)
    return sums + _call("avx2.pmadd.wd", 8, *operands)


DOTS = (
    _vnni("vpdpbusd", 512, "uint8", "int8", "int8x64"),
    _vnni("vpdpwssd", 512, "int16", "int16", "int16x32"),
    _vnni("vpdpbusd", 256, "uint8", "int8", "int8x32"),
    _vnni("vpdpwssd", 256, "int16", "int16", "int16x16"),
    Dot("vpmaddwd.256", 8, "int16", "int16", _vpmaddwd, temporaries=1),
)
