"""Stores weights in 16 bits where the model did. The passes before this one see them as float32.

    w == widen_half(bits)                  if that type holds every value of w
    take(w, i) == widen_half(take(bits, i))

Weights are widened once, at load, unless fusion leaves that to a GPU's kernel. A table is never
widened whole. Bit-exact.
"""

from functools import cache

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import constant, op_name, operands_of, value_of, with_operands
from qcompile.passes.rewrite import SMALL, Rewriter, function_pass, rewrite


def store_half_weights(kind: str) -> tvm.transform.Pass:
    """`kind` is "float16" or "bfloat16"."""
    return function_pass("StoreHalfWeights", lambda function: _store_all(function, kind))


def _store_all(function: relax.Function, kind: str) -> relax.Function:
    @cache
    def bits_of(tensor: relax.Expr) -> relax.Expr | None:
        value = value_of(tensor)
        if value is None or value.dtype != np.float32 or value.size <= SMALL:
            return None
        with np.errstate(all="ignore"):
            half = value.astype(kind)
        exact = np.array_equal(half.astype(np.float32).view(np.uint32), value.view(np.uint32))
        return constant(half.view(np.uint16)) if exact else None

    def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
        operands = operands_of(call)
        narrowed = [bits_of(operand) for operand in operands]
        if all(bits is None for bits in narrowed):
            return None
        if op_name(call) == "relax.take":
            return ops.widen_half(with_operands(call, [narrowed[0], operands[1]]), kind)
        operands = [
            operand if bits is None else graph.emit(ops.widen_half(bits, kind))
            for operand, bits in zip(operands, narrowed, strict=True)
        ]
        return with_operands(call, operands)

    return rewrite(function, rule)
