"""Writes a scale or zero point that is the same everywhere as a scalar.

    op(x, [c, c, ...]) == op(x, c)

Exporters often write per-channel zero points that are all 0. Bit-exact.
"""

import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import constant, op_name, value_of, with_operands
from qcompile.passes.rewrite import Rewriter, rule_pass

_FIRST_PARAMETER = {
    ops.QUANTIZE: 1,
    ops.DEQUANTIZE: 1,
    ops.REQUANTIZE: 1,
    ops.CONV2D: 2,
    ops.MATMUL: 2,
}


def compact_parameters() -> tvm.transform.Pass:
    return rule_pass("CompactParameters", _rule)


def _compact(parameter: relax.Expr) -> relax.Expr:
    value = value_of(parameter)
    if value is None or not value.ndim or not (value == value.flat[0]).all():
        return parameter
    return constant(value.flat[0])


def _rule(_: Rewriter, call: relax.Call) -> relax.Expr | None:
    first = _FIRST_PARAMETER.get(op_name(call))
    if first is None:
        return None
    old = list(call.args)
    new = old[:first] + [_compact(parameter) for parameter in old[first:]]
    return None if new == old else with_operands(call, new)
