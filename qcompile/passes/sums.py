"""How large integer sums can grow, so that rewrites can rule out overflow."""

import math

import numpy as np
from tvm import relax

from qcompile import ops
from qcompile.graph import dtype_of, op_name, shape_of, value_of
from qcompile.passes.rewrite import Rewriter

INT32_MAX = 2**31 - 1


def spread(zero: relax.Expr) -> int:
    """The largest distance of any code from this zero point."""
    limits, value = np.iinfo(dtype_of(zero)), value_of(zero)
    if value is None:
        return limits.max - limits.min
    return max(limits.max - int(value.min()), int(value.max()) - limits.min)


def product_fits_int32(call: relax.Call, bias: np.ndarray | int = 0) -> bool:
    """Whether an integer convolution or matmul, plus `bias`, stays within int32 for any input."""
    _, w, x_zero, w_zero = call.args
    summed = (1, 2, 3) if op_name(call) == ops.CONV2D else (-2,)
    room = INT32_MAX - np.abs(np.asarray(bias, np.float64))
    terms = math.prod(shape_of(w)[axis] for axis in summed)
    if terms * spread(x_zero) * spread(w_zero) <= room.min():
        return True
    weights, zero = value_of(w), value_of(w_zero)
    if weights is None or zero is None:
        return False
    totals = np.abs(weights.astype(np.int16) - zero).sum(
        summed, np.int64, keepdims=len(summed) == 1
    )
    return bool(np.all(totals * spread(x_zero) <= room))


def split_bias(graph: Rewriter, sums: relax.Expr) -> tuple[relax.Expr, np.ndarray] | None:
    """Takes `sums` apart into an integer convolution or matmul and a literal bias, maybe 0."""
    bias = np.zeros((), np.int64)
    if (add := graph.match(sums, "relax.add")) and (value := value_of(add[1])) is not None:
        sums, bias = add[0], value.astype(np.int64)
    if (cast := graph.match(sums, "relax.astype")) and dtype_of(sums) == "int64":
        sums = cast[0]
    return (sums, bias) if graph.match(sums, ops.CONV2D, ops.MATMUL) else None
