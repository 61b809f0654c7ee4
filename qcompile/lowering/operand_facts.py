"""Marks elementwise ops with facts about their operands that let a CPU use fewer instructions.

- A dequantize skips a zero point of 0. With a scale that is a power of two its product is exact,
  and so may fuse with a later sum.
- Floats that are computed from quantized values are finite and bounded, so their requantization
  needs no bounds of its own.
- A weighted sum whose weights end in 16 zeros, as with equal scales, needs only 16 bits.
- NEON multiplies 16-bit halves at twice the rate of words, so a weighted sum's weights are split,
  and a product's factors stay narrow.

Ops keep their names, by which tuning records know a layer. Bit-exact.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, constant, dtype_of, op_name, operands_of, value_of
from qcompile.ops.quantization import BYTES, CENTERED_PRODUCT, WEIGHTED_SUM
from qcompile.ops.registry import call_op
from qcompile.ops.rounding import INT16_LIMIT, INT32_LIMIT, MAGIC_BITS
from qcompile.passes.analysis.accumulators import channel_bounds
from qcompile.passes.rewrite import Rewriter, calls_of, function_pass, rewrite, scalar_of
from qcompile.targets import Target

# A float below this bound is finite, whatever the rounding errors of the ops before.
_FLOAT_LIMIT = 2.0**100


def mark_operand_facts(target: Target) -> tvm.transform.Pass:
    on_arm = target.architecture != "x86_64"

    def run(function: relax.Function) -> relax.Function:
        calls = calls_of(function)
        bounds = _bounds(calls)

        def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
            if op_name(call) == ops.DEQUANTIZE:
                return _dequantize(call)
            if op_name(call) == ops.REQUANTIZE:
                return _requantize(graph, call, bounds[calls[graph.var].args[0]], on_arm)
            if on_arm and op_name(call) == CENTERED_PRODUCT:
                return call_op(CENTERED_PRODUCT, *call.args, widening=True)
            return _weighted_sum(call, on_arm) if op_name(call) == WEIGHTED_SUM else None

        return rewrite(function, rule)

    return function_pass("MarkOperandFacts", run)


def _largest(literal: relax.Expr) -> float:
    value = value_of(literal)
    return math.inf if value is None else float(np.abs(value.astype(np.float64)).max(initial=0))


def _bounds(calls: Mapping[relax.Var, relax.Call]) -> Mapping[relax.Expr, float]:
    """The greatest magnitude of each float tensor; infinite if it is unknown or may be NaN."""
    bounds: dict[relax.Expr, float] = defaultdict(lambda: math.inf)

    def of(x: relax.Expr) -> float:
        bound = bounds[x] if x in calls else _largest(x)
        return bound if bound < _FLOAT_LIMIT else math.inf

    for var, call in calls.items():
        name, operands = op_name(call), operands_of(call)
        if name == CENTERED_PRODUCT:
            bounds[var] = 255**2
        elif dtype_of(var) != "float32":
            continue
        elif name == ops.DEQUANTIZE:
            q, scale, zero = operands
            bounds[var] = _largest_centered(q, calls.get(q), zero) * of(scale)
        elif name in ("relax.add", "relax.subtract"):
            bounds[var] = sum(map(of, operands))
        elif name == "relax.multiply":
            bounds[var] = math.prod(map(of, operands))
        elif name in ("relax.where", "relax.maximum", "relax.minimum"):
            bounds[var] = max(map(of, operands[-2:]))
        bounds[var] = of(var)
    return bounds


def _largest_centered(q: relax.Expr, producer: relax.Call | None, zero: relax.Expr) -> float:
    ends = channel_bounds(producer) if op_name(producer) in (ops.CONV2D, ops.MATMUL) else None
    if ends is None:
        return 2.0 ** np.iinfo(dtype_of(q)).bits
    return float(np.abs(ends).max(initial=0)) + _largest(zero)


def _dequantize(call: relax.Call) -> relax.Expr | None:
    scale, symmetric = value_of(call.args[1]), _largest(call.args[2]) == 0
    exact = False
    if scale is not None:
        fractions, exponents = np.frexp(scale)
        exact = bool((fractions == 0.5).all() and (np.abs(exponents) < 60).all())
    if not symmetric and not exact:
        return None
    return call_op(ops.DEQUANTIZE, *call.args, symmetric=symmetric, exact=exact)


def _requantize(graph: Rewriter, call: relax.Call, bound: float, on_arm: bool) -> relax.Expr | None:
    scaled = bound * _largest(call.args[1])
    if not scaled < INT32_LIMIT:
        return None
    (acc, multiplier, zero), facts = call.args, attributes_of(call)
    if on_arm and graph.match(acc, CENTERED_PRODUCT):
        acc, facts["magic"] = relax.op.add(acc, constant(MAGIC_BITS, "int32")), True
    if on_arm and scaled < INT16_LIMIT and dtype_of(zero) in BYTES:
        known = value_of(zero)
        facts |= {"fits_int16": True, "even_zero": known is not None and not (known % 2).any()}
    return call_op(ops.REQUANTIZE, acc, multiplier, zero, **facts | {"shrinks": True})


def _weighted_sum(call: relax.Call, on_arm: bool) -> relax.Expr | None:
    offset, shift, *terms = call.args
    start, count, values = scalar_of(offset), scalar_of(shift), terms[::2]
    weights = [weight for weight in map(value_of, terms[1::2]) if weight is not None]
    if start is None or count is None or count < 16 or len(weights) < len(values):
        return None
    if any(dtype_of(x) not in BYTES for x in (call, *values)):
        return None
    lows = [weight.astype(np.int16) for weight in weights]
    highs = [np.asarray((w >> 16) + (w >> 15 & 1)).astype(np.int16) for w in weights]
    if not any(low.any() for low in lows):
        short = chain(*zip(values, map(constant, highs), strict=True))
        first, rest = (constant(int(n), "int16") for n in (start >> 16, count - 16))
        return call_op(WEIGHTED_SUM, first, rest, *short, **attributes_of(call))
    if not on_arm:
        return None
    split = []
    for q, low, high in zip(values, lows, highs, strict=True):
        narrow = high.astype(dtype_of(q))
        split += [q, constant(low), constant(narrow if (narrow == high).all() else high)]
    facts = attributes_of(call) | {"high_shift": int(count) - 16}
    return call_op(WEIGHTED_SUM, offset, shift, *split, **facts)
