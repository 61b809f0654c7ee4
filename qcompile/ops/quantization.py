"""Ops between real values, codes and sums.

Scales and zero points are operands that broadcast against the data, so per-tensor, per-channel and
run-time parameters are one case. A result's integer type is that of its zero point.
"""

from tvm import ir, relax, te

from qcompile.errors import CompileError
from qcompile.graph import Shape, dtype_of, shape_of
from qcompile.ops import rounding
from qcompile.ops.registry import call_op, define_op, elementwise, expect_broadcast, expect_dtype

QUANTIZE = "qcompile.quantize"
DEQUANTIZE = "qcompile.dequantize"
REQUANTIZE = "qcompile.requantize"
LOOKUP = "qcompile.lookup"

BYTES = ("uint8", "int8")
CODES = (*BYTES, "uint16", "int16")
SUMS = ("int32", "int64")


def quantize(x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Call:
    """saturate(even(x / scale) + zero)"""
    return call_op(QUANTIZE, x, scale, zero)


def dequantize(codes: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Call:
    """f32(codes - zero) * scale"""
    return call_op(DEQUANTIZE, codes, scale, zero)


def requantize(sums: relax.Expr, multiplier: relax.Expr, zero: relax.Expr) -> relax.Call:
    """saturate(even(f32(sums) * multiplier) + zero)"""
    return call_op(REQUANTIZE, sums, multiplier, zero)


def lookup(codes: relax.Expr, table: relax.Expr) -> relax.Call:
    """table[byte], where the 256 entries are in the order of the codes' unsigned bit patterns."""
    return call_op(LOOKUP, codes, table)


def _check_parameters(data: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> None:
    expect_dtype("the scale", scale, "float32")
    expect_broadcast("the scale", scale, shape_of(data))
    expect_broadcast("the zero point", zero, shape_of(data))


def _quantize_type(x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", x, "float32")
    expect_dtype("the zero point", zero, *CODES)
    _check_parameters(x, scale, zero)
    return shape_of(x), dtype_of(zero)


def _dequantize_type(codes: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", codes, *CODES, *SUMS)
    expect_dtype("the zero point", zero, dtype_of(codes))
    _check_parameters(codes, scale, zero)
    return shape_of(codes), "float32"


def _requantize_type(sums: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", sums, *SUMS)
    expect_dtype("the zero point", zero, *CODES)
    _check_parameters(sums, scale, zero)
    return shape_of(sums), dtype_of(zero)


def _lookup_type(codes: relax.Expr, table: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", codes, *BYTES)
    if shape_of(table) != (256,):
        raise CompileError(f"the table has shape {list(shape_of(table))}, but must have [256]")
    return shape_of(codes), dtype_of(table)


def _lookup(code: ir.Expr, table: te.Tensor) -> ir.Expr:
    return table(code.astype("int32") & 255)


define_op(QUANTIZE, _quantize_type, elementwise(rounding.quantize))
define_op(DEQUANTIZE, _dequantize_type, elementwise(rounding.dequantize))
define_op(REQUANTIZE, _requantize_type, elementwise(rounding.requantize))
define_op(LOOKUP, _lookup_type, elementwise(_lookup, whole=1))
