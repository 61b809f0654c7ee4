"""Interpolation along one axis: the building block of linear and cubic resizing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from tvm import ir, relax, te, tirx

from qcompile.errors import CompileError
from qcompile.graph import Extent, Shape, dtype_of, shape_of
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops import rounding
from qcompile.ops.quantization import ACCUMULATOR_TYPES, QUANTIZED_TYPES
from qcompile.ops.registry import Definition, call_op, compute, define_op, expect_dtype, extents

RESAMPLE = "qcompile.resample"
FILTER_WEIGHTS = "qcompile.filter_weights"


@dataclass(frozen=True)
class Filter:
    """The weight of an input by its distance from the output, which is zero from `radius` on.

    Radius 1 is linear. Radius 2 is Keys' cubic, whose `slope` at distance 1 may be chosen.
    """

    radius: int
    slope: float = 0.0

    def weight(self, d: Any, where: Callable[..., Any], times: Callable[..., Any]) -> Any:
        """The weight at distance `d`, for arrays or for expressions."""
        if self.radius == 1:
            return 1 - d
        a = self.slope
        near = times(times(times(d, a + 2) - (a + 3), d), d) + 1
        return where(d <= 1, near, times(times(times(d - 5, d) + 8, d), a) - 4 * a)


def resample(x: relax.Expr, sources: relax.Expr, weights: relax.Expr, *, axis: int) -> relax.Call:
    """y[i] = sum over t of x[sources[i, t]] * weights[i, t] along `axis`, in the order of t.

    With integer weights, x is converted to their type, and the sum is exact.
    """
    return call_op(RESAMPLE, x, sources, weights, axis=axis)


def _resample_type(
    x: relax.Expr, sources: relax.Expr, weights: relax.Expr, axis: int
) -> tuple[Shape, str]:
    expect_dtype("the weights", weights, "float32", *ACCUMULATOR_TYPES)
    expect_dtype(
        "the input",
        x,
        *(
            (*QUANTIZED_TYPES, *ACCUMULATOR_TYPES)
            if dtype_of(weights) in ACCUMULATOR_TYPES
            else ["float32"]
        ),
    )
    expect_dtype("the sources", sources, "int32")
    shape = shape_of(x)
    if len(shape_of(sources)) != 2 or shape_of(sources) != shape_of(weights):
        raise CompileError("sources and weights must both have shape [outputs, taps]")
    if not 0 <= axis < len(shape):
        raise CompileError(f"a tensor of shape {list(shape)} has no axis {axis}")
    return (*shape[:axis], shape_of(sources)[0], *shape[axis + 1 :]), dtype_of(weights)


def source_of(listed: ir.Expr, extent: Extent) -> ir.Expr:
    """The position on the input's axis that a tap reads."""
    return te.max(te.min(listed, extent - 1), 0)


def weighted_taps(values: Sequence[ir.Expr], weights: Sequence[ir.Expr]) -> ir.Expr:
    """One output, from the elements that its taps read."""

    def term(value: ir.Expr, weight: ir.Expr) -> ir.Expr:
        if (dtype := rounding.scalar_type(weight)) in ACCUMULATOR_TYPES:
            return value.astype(dtype) * weight
        return rounding.product(value, weight)

    return reduce(add, map(term, values, weights))


def resample_expression(
    x: te.Tensor, sources: te.Tensor, weights: te.Tensor, axis: int
) -> te.Tensor:
    shape, (outputs, taps) = extents(x), extents(sources)

    def element(*i: ir.Expr) -> ir.Expr:
        rows = (source_of(sources(i[axis], tap), shape[axis]) for tap in range(taps))
        values = [x(*i[:axis], row, *i[axis + 1 :]) for row in rows]
        return weighted_taps(values, [weights(i[axis], tap) for tap in range(taps)])

    return compute((*shape[:axis], outputs, *shape[axis + 1 :]), element, "resample")


def filter_weights(
    coordinates: relax.Expr, kernel: Filter, extent: Extent, stretch: float, repeat_edges: bool
) -> relax.Call:
    """The weights for `resample` at float32 coordinates on an axis, worked out in float64.

    An output's taps are the `2 * ceil(radius * stretch)` nearest inputs, and sum to 1. Those beyond
    the ends count only if `repeat_edges`.
    """
    options = {"extent": extent, "stretch": float(stretch), "repeat_edges": repeat_edges}
    return call_op(FILTER_WEIGHTS, coordinates, **vars(kernel), **options)


def _filter_weights_type(
    coordinates: relax.Expr, radius: int, stretch: float, **_: Any
) -> tuple[Shape, str]:
    return (*shape_of(coordinates), 2 * math.ceil(radius * stretch)), "float32"


def _filter_weights(
    coordinates: te.Tensor,
    radius: int,
    slope: float,
    extent: Extent,
    stretch: float,
    repeat_edges: bool,
) -> te.Tensor:
    reach, f64 = math.ceil(radius * stretch), rounding.f64
    last = kernel_expression(extent - 1).astype("float64")

    def times(a: ir.Expr, b: Any) -> ir.Expr:
        return rounding.product(a, b if isinstance(b, ir.Expr) else f64(b))

    def weight(center: ir.Expr, offset: ir.Expr) -> ir.Expr:
        source = tirx.floor(center) + offset
        distance = tirx.abs(source - center) / f64(stretch)
        inside = [] if repeat_edges else [source >= 0, source <= last]
        value = rounding.let(
            distance, lambda d: Filter(radius, slope).weight(d, tirx.Select, times)
        )
        return tirx.Select(tirx.all(distance < radius, *inside), value, f64(0))

    def normalized(i: ir.Expr, tap: ir.Expr) -> ir.Expr:
        center = coordinates(i).astype("float64")
        own = weight(center, (tap + 1 - reach).astype("float64"))
        total = reduce(add, (weight(center, f64(k)) for k in range(1 - reach, reach + 1)))
        share = rounding.let(total, lambda t: own / tirx.Select(t == 0, f64(1), t))
        return share.astype("float32")

    return compute((*extents(coordinates), 2 * reach), normalized, "filter_weights")


define_op(FILTER_WEIGHTS, _filter_weights_type, Definition(_filter_weights))
define_op(RESAMPLE, _resample_type, Definition(resample_expression))
