"""Maxima and sums over the windows of an NHWC image."""

from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from qcompile.errors import CompileError
from qcompile.graph import Shape, dims, dtype_of, shape_of
from qcompile.ops import rounding
from qcompile.ops.movement import with_fixed_padding
from qcompile.ops.quantization import BYTES
from qcompile.ops.reduction import lowest, reduce_max, reducer_from
from qcompile.ops.registry import (
    DEFINITIONS,
    Definition,
    call_op,
    compute,
    define_op,
    expect_broadcast,
    expect_dtype,
    extents,
    read_broadcast,
)
from qcompile.ops.window import Padding, Pair, Window

SUM_POOL = "qcompile.sum_pool"
MAX_POOL = "relax.nn.max_pool2d"

# A window up to this size is one expression, so that it fuses with what follows.
_UNROLLED_TAPS = 9
# Up to this many bytes of a larger window's row are added in 16 bits, before the sum is widened.
_INT16_TAPS = 20


def sum_pool(
    x: relax.Expr,
    zero: relax.Expr,
    *,
    size: Pair,
    strides: Pair = (1, 1),
    padding: Padding = (0, 0, 0, 0),
    dilation: Pair = (1, 1),
) -> relax.Call:
    """Each window's sum of x - zero, to which padding adds nothing; an average divides it.

    8-bit values give int32. Floats, whose `zero` is 0, are added in row-major order.
    """
    geometry = {"size": size, "strides": strides, "padding": padding, "dilation": dilation}
    return call_op(SUM_POOL, x, zero, **geometry)


def max_pool(x: relax.Expr, window: Window) -> relax.Call:
    """Relax's max pool of an NHWC image, over a window of a fixed size."""
    x, padding = with_fixed_padding(x, window.padding, float(lowest_value(dtype_of(x))))
    return relax.op.nn.max_pool2d(
        x, window.size, window.strides, padding, window.dilation, layout="NHWC"
    )


def lowest_value(dtype: str) -> float:
    """What a max pool sees in its padding."""
    return -np.inf if "float" in dtype else np.iinfo(dtype).min


def _sum_pool_type(x: relax.Expr, zero: relax.Expr, **geometry: Any) -> tuple[Shape, str]:
    expect_dtype("the input", x, *BYTES, "float32")
    expect_dtype("the zero point", zero, dtype_of(x))
    expect_broadcast("the zero point", zero, (1, 1, 1, 1))
    if len(shape_of(x)) != 4:
        raise CompileError(f"the input has shape {list(shape_of(x))}, but needs 4 axes")
    batch, height, width, channels = shape_of(x)
    dtype = "float32" if dtype_of(x) == "float32" else "int32"
    return (batch, *Window(**geometry).output_size(height, width), channels), dtype


def _pool(
    x: te.Tensor,
    window: Window,
    read: Callable[[tuple[ir.Expr, ...], tuple[Any, Any]], ir.Expr],
    combine: Callable[[ir.Expr, ir.Expr], ir.Expr],
    reducer: Callable[..., ir.Expr],
) -> te.Tensor:
    def pooled(*at: ir.Expr) -> ir.Expr:
        if dims.is_static(window.taps) and window.taps <= _UNROLLED_TAPS:
            taps = product(range(window.size[0]), range(window.size[1]))
            return reduce(combine, (read(at, tap) for tap in taps))
        r, s = (
            te.reduce_axis((0, extent), name)
            for extent, name in zip(window.size, "rs", strict=True)
        )
        return reducer(read(at, (r, s)), [r, s])

    batch, height, width, channels = extents(x)
    return compute((batch, *window.output_size(height, width), channels), pooled, "pool")


def sum_pool_expression(x: te.Tensor, zero: te.Tensor, **geometry: Any) -> te.Tensor:
    window, offset = Window(**geometry), read_broadcast(zero, (0, 0, 0, 0))

    def read(at: tuple[ir.Expr, ...], tap: tuple[Any, Any]) -> ir.Expr:
        seen = window.read(x, at, tap, offset)
        return seen - offset if str(x.dtype) == "float32" else rounding.centered(seen, offset)

    height, width = window.size
    is_large = dims.least(window.taps) > _UNROLLED_TAPS and isinstance(width, int)
    if not is_large or str(x.dtype) == "float32" or any(end != 0 for end in window.padding):
        return _pool(x, window, read, add, te.sum)
    run = max(n for n in range(1, _INT16_TAPS + 1) if width % n == 0)

    def pooled(*at: ir.Expr) -> ir.Expr:
        r, s = te.reduce_axis((0, height), "r"), te.reduce_axis((0, width // run), "s")
        taps = (window.read(x, at, (r, s * run + n), offset).astype("int16") for n in range(run))
        centered = reduce(add, taps) - offset.astype("int16") * tirx.const(run, "int16")
        return te.sum(centered.astype("int32"), [r, s])

    batch, *image, channels = extents(x)
    return compute((batch, *window.output_size(*image), channels), pooled, "pool")


def _larger_number(so_far: ir.Expr, x: ir.Expr) -> ir.Expr:
    """The maximum in an order that has NaN just above minus infinity, which is the padding.

    So a window's NaN is skipped, unless the window holds no other number.
    """

    def larger(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        bottom = lowest("float32")
        return tirx.Select(tirx.any(bottom < a, b == bottom), tirx.Max(b, a), b)

    return rounding.let_all([so_far, x], larger)


_reduce_larger_number = reducer_from("max", _larger_number, lowest)


def max_pool_expression(x: te.Tensor, **attributes: Any) -> te.Tensor:
    if attributes["layout"] != "NHWC" or attributes["ceil_mode"]:
        raise CompileError("a max pool must be NHWC, with ceil_mode written as padding")
    window = Window(*(attributes[key] for key in ("pool_size", "strides", "padding", "dilation")))
    outside = lowest(str(x.dtype))
    is_float = str(x.dtype) == "float32"
    maximum = (_larger_number, _reduce_larger_number) if is_float else (tirx.Max, reduce_max)
    return _pool(x, window, lambda at, tap: window.read(x, at, tap, outside), *maximum)


define_op(SUM_POOL, _sum_pool_type, Definition(sum_pool_expression))
DEFINITIONS[MAX_POOL] = Definition(max_pool_expression)
