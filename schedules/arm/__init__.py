"""The dot-product instructions of ARM."""

from tvm import ir, tirx

from qcompile.schedules.dot import Dot


def _mla(sums: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
    """Multiplies the halves of the words as 32-bit lanes, which any NEON unit can."""
    half = tirx.Broadcast(tirx.const(16, "int32"), 4)
    return sums + ((x << half) >> half) * ((w << half) >> half) + (x >> half) * (w >> half)


DOTS = (Dot("mla.128", 4, "int16", "int16", _mla, temporaries=4),)
