"""Replaces a quantize with literal parameters by cheaper arithmetic with the same bits.

    quantize(dequantize(a) + dequantize(b)) == saturate(a * ma + b * mb + offset >> shift)

for 8-bit operands, and likewise for a difference or a single operand. The integers are searched
for, and kept only if they give the float result for every pair of quantized values. No such
integers exist where the scales produce exact ties.

    quantize(dequantize(a) * dequantize(b)) == requantize(centered_product(a, b), m)

where one operand is broadcast, as in squeeze-and-excite. The multiplier is searched for likewise.

    quantize(x, s) == requantize(x, 1 / s)

where s is a power of two, as quantizers for NPUs choose it: the reciprocal is then exact.

A requantization whose multipliers are all below 1 is marked `shrinks`: its result always fits an
int32.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import constant, dtype_of, op_name, shape_of, value_of
from qcompile.graph.evaluation import evaluate_op
from qcompile.ops.on_arrays import dequantized, quantized, requantized
from qcompile.ops.quantization import BYTES, WEIGHTED_SUM, centered_product, weighted_sum
from qcompile.ops.registry import call_op
from qcompile.passes.rewrite import Rewriter, rule_pass, scalar_of

_SIGNS = {"relax.add": (1, 1), "relax.subtract": (1, -1)}
# Rounding errors of the float form put the weights that fit a few units from the ideal ones.
_WEIGHT_OFFSETS = 0, 1, -1, 2, -2
# This limit leaves room in an int32 for a 16-bit zero point.
_MAX_SMALL_MULTIPLIER = 1 - 2**-10


def shorten_roundings() -> tvm.transform.Pass:
    return rule_pass("ShortenRoundings", _rule)


def _rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    if op_name(call) == ops.QUANTIZE and not graph.is_constant(call.args[0]):
        multiplies = graph.match(call.args[0], "relax.multiply")
        in_integers = (_product_in_integers if multiplies else _in_integers)(graph, call)
        return _by_reciprocal(call) if in_integers is None else in_integers
    if op_name(call) == ops.REQUANTIZE and dtype_of(call.args[0]) == "int32":
        multiplier = value_of(call.args[1])
        if multiplier is not None and (np.abs(multiplier) < _MAX_SMALL_MULTIPLIER).all():
            return call_op(ops.REQUANTIZE, *call.args, shrinks=True)
    return None


def _literals(scale: relax.Expr, zero: relax.Expr) -> tuple[np.ndarray, np.ndarray] | None:
    scale_value, zero_value = scalar_of(scale), scalar_of(zero)
    if scale_value is None or zero_value is None or zero_value.dtype.name not in BYTES:
        return None
    return (scale_value, zero_value) if 2**-60 < abs(scale_value) < 2**60 else None


def _by_reciprocal(call: relax.Call) -> relax.Expr | None:
    (real, _, zero), known = call.args, _literals(*call.args[1:])
    if known is None or math.frexp(known[0])[0] != 0.5:
        return None
    return ops.requantize(real, constant(1 / known[0], "float32"), zero)


def _product_in_integers(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    factors, result = graph.match(call.args[0], "relax.multiply"), _literals(*call.args[1:])
    terms = [graph.match(x, ops.DEQUANTIZE) for x in factors]
    given = [known for term in terms if term and (known := _literals(*term[1:]))]
    # A product of equal shapes often ends a convolution, whose tuning records name its ops.
    if result is None or len(given) < 2 or shape_of(factors[0]) == shape_of(factors[1]):
        return None
    (a_scale, a_zero), (b_scale, b_zero) = given
    a, b = np.ix_(*(np.arange(256) + np.iinfo(zero.dtype).min for _, zero in given))
    wanted = quantized(dequantized(a, *given[0]) * dequantized(b, *given[1]), *result)
    products = ((a - a_zero) * (b - b_zero)).astype(np.int32)
    ideal = float(a_scale) * float(b_scale) / float(result[0])
    for nudge in _WEIGHT_OFFSETS if abs(ideal) < _MAX_SMALL_MULTIPLIER else ():
        multiplier = np.asarray(ideal + nudge * np.spacing(np.float32(ideal)), np.float32)
        if np.array_equal(requantized(products, multiplier, result[1]), wanted):
            product = centered_product(terms[0][0], constant(a_zero), terms[1][0], constant(b_zero))
            return ops.requantize(product, constant(multiplier), call.args[2])
    return None


def _in_integers(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    real, result = call.args[0], _literals(*call.args[1:])
    signs = _SIGNS.get(op_name(graph.producer(real)), (1,))
    terms = [graph.match(x, ops.DEQUANTIZE) for x in graph.match(real, *_SIGNS) or [real]]
    given = [known for term in terms if term and (known := _literals(*term[1:]))]
    if result is None or len(given) < len(terms):
        return None
    values = np.ix_(*(np.arange(256) + np.iinfo(zero.dtype).min for _, zero in given))
    reals = reduce(
        np.add,
        (s * dequantized(x, *known) for s, x, known in zip(signs, values, given, strict=True)),
    )
    ratios = [
        sign * float(scale) / float(result[0])
        for sign, (scale, _) in zip(signs, given, strict=True)
    ]
    # Take the most fractional bits with which the total, before it saturates, fits an int32.
    largest = float(np.abs(reals).max()) / abs(float(result[0])) + abs(int(result[1])) + 2
    shift = 30 - math.floor(math.log2(largest))
    if shift < 1 or not (found := _fit(values, quantized(reals, *result), ratios, shift)):
        return None
    offset, *weights = (constant(np.int64(number).astype(np.int32)) for number in found)
    operands = itertools.chain(*zip((term[0] for term in terms), weights, strict=True))
    return weighted_sum(offset, constant(shift, "int32"), *operands, dtype=dtype_of(call))


def _fit(
    values: Sequence[np.ndarray], wanted: np.ndarray, ratios: Sequence[float], shift: int
) -> list[int] | None:
    """Searches for an offset and weights that map every combination of `values` to `wanted`."""
    limits, floors = np.iinfo(wanted.dtype), wanted.astype(np.int64) << shift
    for nudges in itertools.product(_WEIGHT_OFFSETS, repeat=len(ratios)):
        weights = [
            round(ratio * 2**shift) + nudge for ratio, nudge in zip(ratios, nudges, strict=True)
        ]
        totals = sum(x * weight for x, weight in zip(values, weights, strict=True))
        missing = floors - totals
        # A saturated result bounds the offset on one side only.
        offset = missing.max(where=wanted > limits.min, initial=missing.min())
        if np.abs(totals + offset).max() >= 2**31:
            continue
        first, count, *factors = np.array([offset, shift, *weights]).astype(np.int32)
        terms = itertools.chain(*zip(values, factors, strict=True))
        operands = map(np.asarray, (first, count, *terms))
        if np.array_equal(evaluate_op(WEIGHTED_SUM, *operands, dtype=wanted.dtype.name), wanted):
            return [int(offset), *weights]
    return None
