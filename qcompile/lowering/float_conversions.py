"""Spares a layer's requantization its two conversions, which many ARM cores run at a quarter rate.

    f32(acc) == the float with the bits of 1.5 * 2**23 plus acc, less 1.5 * 2**23

for accumulators up to 2**22 in size. Those bits join the bias, so one subtraction converts. Larger
accumulators do no harm where the result has saturated by then.

    even(x) == the low 16 bits of x + 1.5 * 2**23

where the weights prove that x fits int16. Bit-exact.
"""

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, constant, dtype_of, op_name, value_of
from qcompile.graph.evaluation import evaluate_op
from qcompile.ops.quantization import BYTES
from qcompile.ops.registry import call_op
from qcompile.ops.rounding import MAGIC_BITS, MAGIC_RANGE
from qcompile.passes.analysis.accumulators import channel_bounds, split_bias
from qcompile.passes.rewrite import Rewriter, rule_pass

# This limit leaves room in an int16 for the zero point.
_MAX_SCALED = 2**15 - 2**9
# Beyond this size, an accumulator plus the magic bits is no longer a finite, positive float.
_MAX_ACCUMULATOR = 2**29


def avoid_conversions() -> tvm.transform.Pass:
    return rule_pass("AvoidConversions", _rule)


def _rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    if op_name(call) != ops.REQUANTIZE or dtype_of(call) not in BYTES:
        return None
    acc, *parameters = call.args
    multiplier, zero = map(value_of, parameters)
    parts = split_bias(graph, acc) if dtype_of(acc) == "int32" else None
    if not parts or multiplier is None or zero is None:
        return None
    unbiased, bias = parts
    if (bounds := channel_bounds(graph.producer(unbiased))) is None:
        return None
    ends = [end + bias for end in bounds]
    facts = attributes_of(call)
    reals = ends
    # Without a bias the layer would gain an op, and lose its tuning records.
    if not acc.same_as(unbiased) and all(_converts(end, *ends, multiplier, zero) for end in ends):
        acc = relax.op.add(unbiased, constant(bias + MAGIC_BITS, "int32"))
        reals = [*map(_as_converted, ends)]
        facts["magic"] = True
    if all((np.abs(real * multiplier.astype(np.float64)) < _MAX_SCALED).all() for real in reals):
        facts |= {"fits_int16": True, "even_zero": not (zero % 2).any()}
    return call_op(ops.REQUANTIZE, acc, *parameters, **facts)


def _as_converted(acc: np.ndarray) -> np.ndarray:
    def as_float(bits: np.ndarray | int) -> np.ndarray:
        return np.asarray(bits, np.int32).view(np.float32).astype(np.float64)

    return as_float(acc + MAGIC_BITS) - as_float(MAGIC_BITS)


def _converts(
    end: np.ndarray, low: np.ndarray, high: np.ndarray, multiplier: np.ndarray, zero: np.ndarray
) -> bool:
    """Whether the subtraction gives the right results from the exact range out to `end`.

    Both conversions are monotonic, so it is enough that all are equal at that stretch's two ends.
    """
    if np.abs(end).max() > _MAX_ACCUMULATOR:
        return False
    start = np.clip(np.clip(end, -MAGIC_RANGE, MAGIC_RANGE), low, high)
    first, *others = (
        evaluate_op(ops.REQUANTIZE, (acc + offset).astype(np.int32), multiplier, zero, magic=magic)
        for acc in (start, end)
        for offset, magic in ((0, False), (MAGIC_BITS, True))
    )
    return all(np.array_equal(first, other) for other in others)
