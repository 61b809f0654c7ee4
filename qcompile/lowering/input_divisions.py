"""Quantizes a model's inputs and resizes without dividing, which takes ARM cores up to ten cycles.

    quantize(x / scale) == quantize(fma(x, high, x * low))

where `high` is the reciprocal rounded down, and `low` the rest. Both are positive, so neither side
ever decreases. They are compared on both sides of each of the 255 thresholds, which proves them
equal for every float; where they differ, the division stays. Bit-exact.
"""

from fractions import Fraction

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import op_name, operands_of
from qcompile.ops.movement import RESHAPE
from qcompile.ops.on_arrays import quantized, requantized
from qcompile.ops.quantization import BYTES
from qcompile.ops.registry import call_op
from qcompile.ops.thresholds import thresholds_of
from qcompile.passes.analysis import axes
from qcompile.passes.rewrite import Rewriter, rule_pass, scalar_of, typical_size_of

# The reciprocal becomes part of the kernel, which equal layers could otherwise share. So only the
# ops that prepare a large input qualify, and resizes, of which a model has few.
_FEWEST_ELEMENTS = 1024
_MOVES = RESHAPE, axes.PERMUTE, axes.TAKE, *axes.SLICES, *axes.PADS


def avoid_input_divisions() -> tvm.transform.Pass:
    return rule_pass("AvoidInputDivisions", _rule)


def _rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    if op_name(call) != ops.QUANTIZE or typical_size_of(call) < _FEWEST_ELEMENTS:
        return None
    scale, zero = map(scalar_of, call.args[1:])
    if scale is None or zero is None or zero.dtype.name not in BYTES:
        return None
    is_rare = graph.match(call.args[0], ops.RESAMPLE) or _prepares_input(graph, call.args[0])
    if not 2**-60 < scale < 2**60 or not is_rare:
        return None
    parts = reciprocal_parts(scale, zero)
    return parts and call_op(ops.QUANTIZE, *call.args, high=parts[0], low=parts[1])


def _prepares_input(graph: Rewriter, x: relax.Expr) -> bool:
    """Whether `x` follows from one input by ops that only move or map its elements."""
    while name := op_name(call := graph.producer(x)):
        varying = {each for each in operands_of(call) if not graph.is_constant(each)}
        maps = name in ops.DEFINITIONS and ops.DEFINITIONS[name].element
        if len(varying) != 1 or not (maps or name in _MOVES):
            return False
        x = varying.pop()
    return not graph.is_constant(x)


def reciprocal_parts(scale: np.ndarray, zero: np.ndarray) -> tuple[float, float] | None:
    """`high` and `low`, if they quantize every float as the division does."""
    exact = 1 / Fraction(float(scale))
    high = np.float32(float(exact))
    if Fraction(float(high)) >= exact:
        high = np.nextafter(high, np.float32(0))
    rest = np.float32(float(exact - Fraction(float(high))))
    x = np.concatenate(thresholds_of(ops.QUANTIZE, scale, zero))
    # A quotient that is all but a tie may need the rest to be rounded the other way.
    for low in rest, *np.nextafter(rest, np.array([0, 1e30], np.float32)):
        quotients = _fused(x, high, x * low)
        if np.array_equal(requantized(quotients, np.ones(()), zero), quantized(x, scale, zero)):
            return float(high), float(low)
    return None


def _fused(a: np.ndarray, b: np.floating, c: np.ndarray) -> np.ndarray:
    """a * b + c in float32 with one rounding, where c is smaller than the product.

    The sum is rounded to an odd float64 unless it is exact, so the second rounding does no harm.
    """
    product = a.astype(np.float64) * np.float64(b)
    total = product + c
    error = c - (total - product)
    is_even = total.view(np.int64) % 2 == 0
    towards = np.nextafter(total, np.copysign(np.inf, error))
    return np.where(is_even & (error != 0), towards, total).astype(np.float32)
