"""Ops between real values, quantized values and accumulators.

Scales and zero points are operands that broadcast against the data, so per-tensor, per-channel and
run-time parameters are one case. A result's integer type is that of its zero point.

The released parameter names `codes`, `sums` and `steps` mean quantized values, accumulators, and
real values already divided by their scale.
"""

from tvm import ir, relax, te, tirx

from qcompile.errors import CompileError
from qcompile.graph import Shape, dtype_of, shape_of
from qcompile.graph.dims import broadcast_shapes
from qcompile.ops import rounding, wrapping
from qcompile.ops.registry import call_op, define_op, elementwise, expect_broadcast, expect_dtype

QUANTIZE = "qcompile.quantize"
QUANTIZE_AWAY = "qcompile.quantize_away"
DEQUANTIZE = "qcompile.dequantize"
REQUANTIZE = "qcompile.requantize"
SCALE_BY_PRODUCT = "qcompile.scale_by_product"
HYBRID_ZERO_POINT = "qcompile.hybrid_zero_point"
WEIGHTED_SUM = "qcompile.weighted_sum"
CENTERED_PRODUCT = "qcompile.centered_product"
LOOKUP = "qcompile.lookup"

BYTES = ("uint8", "int8")
QUANTIZED_TYPES = (*BYTES, "uint16", "int16")
ACCUMULATOR_TYPES = ("int32", "int64")


def quantize(x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Call:
    """saturate(even(x / scale) + zero)"""
    return call_op(QUANTIZE, x, scale, zero)


def quantize_away(steps: relax.Expr, zero: relax.Expr) -> relax.Call:
    """saturate(away(steps) + zero)"""
    return call_op(QUANTIZE_AWAY, steps, zero)


def dequantize(codes: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Call:
    """f32(codes - zero) * scale"""
    return call_op(DEQUANTIZE, codes, scale, zero)


def requantize(sums: relax.Expr, multiplier: relax.Expr, zero: relax.Expr) -> relax.Call:
    """saturate(even(f32(sums) * multiplier) + zero), where `sums` may be float already."""
    return call_op(REQUANTIZE, sums, multiplier, zero)


def scale_by_product(accumulators: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Call:
    """f32(accumulators) * (a * b)

    As one op, it never stores the product of a scale for each row and a scale for each column.
    """
    return call_op(SCALE_BY_PRODUCT, accumulators, a, b)


def hybrid_zero_point(low: relax.Expr, high: relax.Expr) -> relax.Call:
    """The int8 zero point with which LiteRT quantizes a hybrid layer's input of that range."""
    return call_op(HYBRID_ZERO_POINT, low, high)


def weighted_sum(
    offset: relax.Expr, shift: relax.Expr, *terms: relax.Expr, dtype: str
) -> relax.Call:
    """saturate(offset + sum(q * weight) >> shift), in `offset`'s type, which may wrap on the way.

    `terms` are quantized tensors and their weights in turn. With the attribute `high_shift`, which
    is `shift` less 16, each weight comes as two operands: its signed low and high 16 bits.
    """
    return call_op(WEIGHTED_SUM, offset, shift, *terms, dtype=dtype)


def centered_product(
    a: relax.Expr, a_zero: relax.Expr, b: relax.Expr, b_zero: relax.Expr
) -> relax.Call:
    """(a - a_zero) * (b - b_zero) of 8-bit values, in int32."""
    return call_op(CENTERED_PRODUCT, a, a_zero, b, b_zero)


def lookup(codes: relax.Expr, table: relax.Expr) -> relax.Call:
    """table[byte], where the 256 entries are in the order of the unsigned bit patterns."""
    return call_op(LOOKUP, codes, table)


def _check_parameters(data: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> None:
    expect_dtype("the scale", scale, "float32")
    expect_broadcast("the scale", scale, shape_of(data))
    expect_broadcast("the zero point", zero, shape_of(data))


def _quantize_type(
    x: relax.Expr, scale: relax.Expr, zero: relax.Expr, **_: object
) -> tuple[Shape, str]:
    expect_dtype("the input", x, "float32")
    expect_dtype("the zero point", zero, *QUANTIZED_TYPES)
    _check_parameters(x, scale, zero)
    return shape_of(x), dtype_of(zero)


def _quantize_away_type(scaled: relax.Expr, zero: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", scaled, "float32")
    expect_dtype("the zero point", zero, *QUANTIZED_TYPES)
    expect_broadcast("the zero point", zero, shape_of(scaled))
    return shape_of(scaled), dtype_of(zero)


def _dequantize_type(
    q: relax.Expr, scale: relax.Expr, zero: relax.Expr, **_: object
) -> tuple[Shape, str]:
    expect_dtype("the input", q, *QUANTIZED_TYPES, *ACCUMULATOR_TYPES)
    expect_dtype("the zero point", zero, dtype_of(q))
    _check_parameters(q, scale, zero)
    return shape_of(q), "float32"


def _requantize_type(
    acc: relax.Expr, scale: relax.Expr, zero: relax.Expr, *_: relax.Expr, **__: object
) -> tuple[Shape, str]:
    expect_dtype("the input", acc, *ACCUMULATOR_TYPES, "float32")
    expect_dtype("the zero point", zero, *QUANTIZED_TYPES)
    _check_parameters(acc, scale, zero)
    return shape_of(acc), dtype_of(zero)


def _scale_by_product_type(accumulators: relax.Expr, *scales: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", accumulators, "int32")
    for scale in scales:
        expect_dtype("a scale", scale, "float32")
        expect_broadcast("a scale", scale, shape_of(accumulators))
    return shape_of(accumulators), "float32"


def _scale_by_product(accumulator: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return rounding.product(accumulator.astype("float32"), rounding.product(a, b))


def _hybrid_zero_point_type(low: relax.Expr, high: relax.Expr) -> tuple[Shape, str]:
    for end in low, high:
        expect_dtype("the range", end, "float32")
    return broadcast_shapes(shape_of(low), shape_of(high)), "int8"


def _weighted_sum_type(*operands: relax.Expr, dtype: str, **_: object) -> tuple[Shape, str]:
    return broadcast_shapes(*map(shape_of, operands)), str(dtype)


def _weighted_sum(
    offset: ir.Expr, shift: ir.Expr, *terms: ir.Expr, dtype: str, high_shift: int | None = None
) -> ir.Expr:
    if high_shift is not None:
        return rounding.saturate(
            _high_half(offset, *terms) >> tirx.const(int(high_shift), "int16"), str(dtype)
        )
    signed = rounding.scalar_type(offset)
    unsigned = f"u{signed}"
    total = offset.astype(unsigned)
    for q, weight in zip(terms[::2], terms[1::2], strict=True):
        total += q.astype(signed).astype(unsigned) * weight.astype(unsigned)
    return rounding.saturate(tirx.reinterpret(signed, total) >> shift, str(dtype))


def _high_half(offset: ir.Expr, *terms: ir.Expr) -> ir.Expr:
    """The high 16 bits of a weighted sum, to which the weights' high halves add directly."""

    def of_values(*values: ir.Expr) -> ir.Expr:
        total = offset
        for q, low in zip(values, terms[1::3], strict=True):
            total = wrapping.add(total, q.astype("int32") * low.astype("int32"))
        half = (total >> 16).astype("int16")
        for q, high in zip(values, terms[2::3], strict=True):
            half = wrapping.add(half, wrapping.multiply(q.astype("int16"), high.astype("int16")))
        return half

    return rounding.let_all(terms[::3], of_values)


def _centered_product_type(*operands: relax.Expr, **_: object) -> tuple[Shape, str]:
    for operand in operands:
        expect_dtype("an input", operand, *BYTES)
    return broadcast_shapes(*map(shape_of, operands)), "int32"


def _centered_product(
    a: ir.Expr, a_zero: ir.Expr, b: ir.Expr, b_zero: ir.Expr, widening: bool = False
) -> ir.Expr:
    """The factors stay in 16 bits for a CPU that has a `widening` multiplication."""
    dtype = "int16" if widening else "int32"
    x, y = (q.astype(dtype) - zero.astype(dtype) for q, zero in ((a, a_zero), (b, b_zero)))
    return x.astype("int32") * y.astype("int32")


def _lookup_type(q: relax.Expr, table: relax.Expr) -> tuple[Shape, str]:
    expect_dtype("the input", q, *BYTES)
    if shape_of(table) != (256,):
        raise CompileError(f"the table has shape {list(shape_of(table))}, but must have [256]")
    return shape_of(q), dtype_of(table)


def _lookup(q: ir.Expr, table: te.Tensor) -> ir.Expr:
    if isinstance(q, ir.Var):
        # TVM would copy a plain name into the block's list of reads, where it is not defined.
        q = tirx.reinterpret("uint8", q.astype("int8"))
    return table(rounding.let(q.astype("uint8"), lambda byte: byte.astype("int32")))


define_op(QUANTIZE_AWAY, _quantize_away_type, elementwise(rounding.quantize_away))
define_op(QUANTIZE, _quantize_type, elementwise(rounding.quantize))
define_op(DEQUANTIZE, _dequantize_type, elementwise(rounding.dequantize, foldable=False))
define_op(REQUANTIZE, _requantize_type, elementwise(rounding.requantize))
define_op(SCALE_BY_PRODUCT, _scale_by_product_type, elementwise(_scale_by_product))
define_op(HYBRID_ZERO_POINT, _hybrid_zero_point_type, elementwise(rounding.hybrid_zero_point))
define_op(WEIGHTED_SUM, _weighted_sum_type, elementwise(_weighted_sum))
define_op(CENTERED_PRODUCT, _centered_product_type, elementwise(_centered_product))
define_op(LOOKUP, _lookup_type, elementwise(_lookup, whole=1))
