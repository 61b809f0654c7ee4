"""Replaces costly elementwise work on one 8-bit tensor by a lookup table (LUT).

    f(q) == lookup(q, f(all 256 quantized values))

where f is any subgraph of elementwise ops whose other operands are constants that are the same
everywhere. The table is left as ops on a constant, so the same kernels compute it, at load.
Bit-exact.
"""

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import (
    constant,
    dtype_of,
    has_run_time_size,
    op_name,
    operands_of,
    shape_of,
    value_of,
    with_operands,
)
from qcompile.ops.quantization import BYTES
from qcompile.passes.analysis import axes
from qcompile.passes.rewrite import (
    Rewriter,
    calls_of,
    function_pass,
    readers_of,
    rewrite,
    size_of,
    typical_size_of,
)

_TRANSCENDENTAL = tuple(
    f"relax.{name}" for name in ("exp", "log", "sigmoid", "tanh", "erf", "power")
)

_DIVIDING = {ops.QUANTIZE, "relax.divide"}

# Up to this many simple ops are quicker in vectors than a lookup that goes element by element.
_CHEAP_OPS = 8
_ENTRIES = 256


def tabulate() -> tvm.transform.Pass:
    return function_pass("Tabulate", _tabulate)


def _is_uniform(calls: dict[relax.Var, relax.Call], x: relax.Expr) -> bool:
    """Whether a constant has one value throughout, as an image's mean for each channel may."""
    if size_of(x) == 1:
        return True
    if op_name(calls.get(x)) == ops.DEQUANTIZE:
        return all(_is_uniform(calls, operand) for operand in operands_of(calls[x]))
    value = value_of(x)
    return (
        value is not None
        and value.size > 0
        and value.tobytes() == value.flat[0].tobytes() * value.size
    )


def _only_value(graph: Rewriter, calls: dict[relax.Var, relax.Call], x: relax.Expr) -> relax.Expr:
    """A constant that `_is_uniform`, as a scalar."""
    if size_of(x) == 1:
        return axes.as_scalar(graph, x)
    if (value := value_of(x)) is not None:
        return constant(value.flat[0])
    operands = [_only_value(graph, calls, operand) for operand in operands_of(calls[x])]
    return graph.emit(with_operands(calls[x], operands))


def _roots(function: relax.Function) -> dict[relax.Var, relax.Expr]:
    """Maps each elementwise function of one 8-bit tensor to the earliest such tensor, its root."""
    varying = set(function.params)
    roots: dict[relax.Var, relax.Expr] = {}
    calls = calls_of(function)
    for var, call in calls.items():
        operands = operands_of(call)
        inputs = [x for x in operands if x in varying]
        if not inputs:
            varying.update([var] * has_run_time_size(call))
            continue
        varying.add(var)
        root = roots.get(inputs[0], inputs[0])
        if (
            ops.DEFINITIONS[op_name(call)].element
            and dtype_of(root) in BYTES
            and typical_size_of(root) > 1
            and shape_of(root) == shape_of(var)
            and all(
                roots.get(x, x) == root if x in varying else _is_uniform(calls, x) for x in operands
            )
        ):
            roots[var] = root
    return roots


def _ends(function: relax.Function, roots: dict[relax.Var, relax.Expr]) -> set[relax.Var]:
    """The results that a table could hold: those read outside their elementwise subgraph.

    If such a result is a dequantize or a bool, the tensors just before it count instead.
    """
    calls, readers = calls_of(function), readers_of(function)
    ends: set[relax.Var] = set()
    outside: set[relax.Var] = set()
    for var in reversed(roots):
        if all(reader in roots and reader not in outside for reader in readers[var]):
            continue
        call = calls[var]
        widens = op_name(call) == ops.DEQUANTIZE and dtype_of(call.args[0]) in BYTES
        (outside if widens or dtype_of(var) == "bool" else ends).add(var)
    return ends


def _costly_ends(function: relax.Function, roots: dict[relax.Var, relax.Expr]) -> set[relax.Var]:
    calls, ends = calls_of(function), _ends(function, roots)
    # The ops since the last table, for the variables that are still cheap.
    cheap_ops: dict[relax.Var, set[relax.Var]] = {}
    costly = set()
    for var in roots:
        earlier = [x for x in operands_of(calls[var]) if x in roots]
        if op_name(calls[var]) not in _TRANSCENDENTAL and all(x in cheap_ops for x in earlier):
            own = {var}.union(*(cheap_ops[x] for x in earlier))
            if len(own) <= _CHEAP_OPS:
                cheap_ops[var] = own
        if var in ends and (var not in cheap_ops or _divides_for_bytes(calls, var, cheap_ops[var])):
            costly.add(var)
            cheap_ops[var] = set()
    return costly


def _divides_for_bytes(
    calls: dict[relax.Var, relax.Call], end: relax.Var, cheap_ops: set[relax.Var]
) -> bool:
    """Whether the ops divide and give 8-bit results, whose table fits registers and is quicker.

    A plain rescale does not count, since `short_roundings.py` removes its division.
    """
    names = [op_name(calls[var]) for var in cheap_ops]
    divides = sorted(names) != [ops.DEQUANTIZE, ops.QUANTIZE] and not _DIVIDING.isdisjoint(names)
    return divides and dtype_of(end) in BYTES and typical_size_of(end) >= _ENTRIES


def _tabulate(function: relax.Function) -> relax.Function:
    roots = _roots(function)
    costly = _costly_ends(function, roots)
    if not costly:
        return function
    calls, tabulated = calls_of(function), {roots[var] for var in costly}
    tables = {root: constant(np.arange(_ENTRIES).astype(dtype_of(root))) for root in tabulated}

    def rule(graph: Rewriter, _: relax.Call) -> relax.Expr | None:
        var = graph.var
        if roots.get(var) not in tabulated:
            return None
        operands = [
            tables[x] if x in tables else _only_value(graph, calls, x)
            for x in operands_of(calls[var])
        ]
        tables[var] = graph.emit(with_operands(calls[var], operands))
        return ops.lookup(roots[var], tables[var]) if var in costly else None

    return rewrite(function, rule)
