"""Spares a layer's requantization its conversions between integers and floats.

    f32(acc) == the float with the bits of C plus acc, less C

where C is 1.5 * 2**23 for accumulators up to 2**22 in size, or 2**23 for those from 0 to 2**23. The
bits join the bias. Other accumulators do no harm where the result has saturated by then.

Many ARM cores convert at a quarter of the rate at which they add, so they take the first form, and

    even(x) == the low 16 bits of x + 1.5 * 2**23

where the weights prove that x fits int16. Elsewhere only the second form pays, after which one
fused multiply-add converts and scales. It suits the layers that end in a ReLU. Bit-exact.
"""

from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, constant, dtype_of, op_name, shape_of, value_of
from qcompile.ops.on_arrays import requantized
from qcompile.ops.quantization import BYTES
from qcompile.ops.registry import call_op
from qcompile.ops.rounding import INT16_LIMIT, INT32_LIMIT, MAGIC_BITS, RECTIFIED_BITS
from qcompile.passes.analysis.accumulators import channel_bounds, split_bias
from qcompile.passes.rewrite import Rewriter, rule_pass
from qcompile.targets import Target

# Beyond this size, an accumulator plus either constant's bits is no finite, positive float.
_MAX_ACCUMULATOR = 2**29
# These ARM cores take as long to add a vector of floats as to convert it.
_HALF_WIDTH_FLOATS = "cortex-a57", "cortex-a72"


@dataclass(frozen=True)
class _Requantization:
    """A requantization of a convolution or matmul whose parameters are all literal."""

    call: relax.Call
    unbiased: relax.Expr
    bias: np.ndarray
    ends: np.ndarray  # each channel's lowest and highest accumulator, with the bias
    multiplier: np.ndarray
    zero: np.ndarray

    def can_take(self, bits: int) -> bool:
        """Whether the results stay the same if the accumulators are converted with those bits.

        Both conversions are monotonic. So beyond the range in which they are equal, it is enough
        that both give one result at the two ends of the stretch.
        """
        # Without a bias the layer would gain an op, and lose its tuning records.
        if self.call.args[0].same_as(self.unbiased) or np.abs(self.ends).max() > _MAX_ACCUMULATOR:
            return False
        lowest = RECTIFIED_BITS - bits
        starts = np.clip(np.clip(self.ends, lowest, lowest + 2**23), *self.ends)
        first, *others = (
            requantized(real.astype(np.float32), self.multiplier, self.zero)
            for acc in (starts, self.ends)
            for real in (acc, _converted(acc, bits))
        )
        return all(np.array_equal(first, other) for other in others)

    def stays_below(self, limit: int, bits: int | None) -> bool:
        """Whether every accumulator is smaller than `limit`, once it is converted and scaled."""
        reals = self.ends if bits is None else _converted(self.ends, bits)
        return bool((np.abs(reals * self.multiplier.astype(np.float64)) < limit).all())

    def rewritten(self, bits: int | None, *more: relax.Expr, **facts: bool) -> relax.Expr:
        acc, parameters = self.call.args[0], (constant(self.multiplier), self.call.args[2])
        if bits is not None:
            acc = relax.op.add(self.unbiased, constant(self.bias + bits, "int32"))
        return call_op(ops.REQUANTIZE, acc, *parameters, *more, **attributes_of(self.call) | facts)


def avoid_conversions(target: Target) -> tvm.transform.Pass:
    adds_slowly = target.llvm_cpu in _HALF_WIDTH_FLOATS
    adds_quickly = target.architecture != "x86_64" and not adds_slowly
    has_fma = adds_slowly or "fma" in target.requires

    def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
        if op_name(call) != ops.REQUANTIZE or dtype_of(call) not in BYTES:
            return None
        is_rectified = np.all(value_of(call.args[2]) == np.iinfo(dtype_of(call)).min)
        applies = adds_quickly or (is_rectified and has_fma)
        if not applies or (found := _requantization(graph, call)) is None:
            return None
        return _by_additions(found) if adds_quickly else _by_fused_product(found)

    return rule_pass("AvoidConversions", rule)


def _requantization(graph: Rewriter, call: relax.Call) -> _Requantization | None:
    acc, *parameters = call.args
    multiplier, zero = map(value_of, parameters)
    parts = split_bias(graph, acc) if dtype_of(acc) == "int32" else None
    if not parts or multiplier is None or zero is None:
        return None
    unbiased, bias = parts
    if (bounds := channel_bounds(graph.producer(unbiased))) is None:
        return None
    bounds = bounds.reshape(2, -1) if bounds[0].size == bounds.shape[-1] else bounds
    *ends, _, _ = np.broadcast_arrays(*(end + bias for end in bounds), multiplier, zero)
    return _Requantization(call, unbiased, bias, np.stack(ends), multiplier, zero)


def _by_additions(found: _Requantization) -> relax.Expr:
    bits = MAGIC_BITS if found.can_take(MAGIC_BITS) else None
    fits_int16 = found.stays_below(INT16_LIMIT, bits)
    even_zero = fits_int16 and not (found.zero % 2).any()
    facts = {"magic": bool(bits), "fits_int16": fits_int16, "even_zero": even_zero}
    # Beyond the exact range such a float grows exponentially, so a small multiplier proves nothing.
    if bits and not found.stays_below(INT32_LIMIT, bits):
        facts["shrinks"] = False
    return found.rewritten(bits, **facts)


@np.errstate(over="ignore")
def _by_fused_product(found: _Requantization) -> relax.Expr | None:
    # A dead channel has one result, and often a huge bias. The correction alone then gives that.
    low, high = requantized(found.ends.astype(np.float32), found.multiplier, found.zero)
    live = low != high
    if live.all():  # a scalar multiplier then stays a scalar
        live, low = np.True_, found.zero
    bias, multiplier = np.where(live, found.bias, 0), np.where(live, found.multiplier, 0)
    found = replace(found, bias=bias, ends=found.ends - found.bias + bias, multiplier=multiplier)
    results = low.astype(np.float32) - found.zero
    correction = np.where(live, multiplier * np.float32(-(2**23)), results)
    # An operand of the result's shape would enter the layer's workload, and orphan its records.
    if correction.shape == shape_of(found.call) or not np.isfinite(correction).all():
        return None
    if found.can_take(RECTIFIED_BITS) and found.stays_below(INT32_LIMIT, RECTIFIED_BITS):
        return found.rewritten(RECTIFIED_BITS, constant(correction))
    return None


def _converted(acc: np.ndarray, bits: int) -> np.ndarray:
    """The float with those bits plus `acc`, less the one with those bits."""
    with_acc, alone = (np.asarray(x, np.int32).view(np.float32) for x in (acc + bits, bits))
    return with_acc.astype(np.float64) - alone
