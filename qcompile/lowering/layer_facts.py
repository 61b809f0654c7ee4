"""Describes a fused group for reports, and carries that description to the code generator."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
from tvm import relax

from qcompile import ops
from qcompile.graph import (
    Extent,
    attributes_of,
    bindings_of,
    dtype_of,
    op_name,
    operands_of,
    results_of,
    shape_of,
)
from qcompile.graph.dim_expressions import extents_as_text
from qcompile.graph.dims import is_static, minimum, typical
from qcompile.layers import Layer
from qcompile.ops.attention import AttentionProblem
from qcompile.schedules.core.group import is_elementwise

THREADS = "qcompile.threads"  # the thread count that a lowered function's schedules assume
SETTINGS = "qcompile.settings"  # the `ModelSettings` that it is to be planned with, as JSON
_ATTRIBUTE = "qcompile.layers"

# These read no more of their first operand than they write.
_PARTIAL_READERS = "relax.take", "relax.strided_slice"


def describe_group(function: relax.Function) -> Layer:
    calls = {var: call for var, call in bindings_of(function) if op_name(call)}
    results = results_of(function)
    sizes = {tensor: _bytes_of(tensor) for tensor in [*function.params, *results]}
    for var, call in calls.items():
        if op_name(call) in _PARTIAL_READERS and (source := operands_of(call)[0]) in sizes:
            sizes[source] = minimum(sizes[source], _bytes_of(var))
        if op_name(call) == ops.BLOCK_TAKE:
            sizes |= {
                x: minimum(sizes[x], _bytes_of(var)) for x in operands_of(call)[1:] if x in sizes
            }
    contractions = [call for var, call in calls.items() if multiply_adds_of(var, call)]
    main = next((call for call in calls.values() if not is_elementwise(call)), None)
    names = tuple(dict.fromkeys(map(_short_name, calls.values())))
    multiply_adds = sum(_multiply_adds(var, call) for var, call in calls.items())
    figures = multiply_adds, sum(sizes.values()), *shape_of(results[0])
    return Layer(
        tensor=results[0].name,
        op=_short_name(main) or names[0],
        ops=names,
        precision=_precision(contractions[0]) if contractions else dtype_of(results[0]),
        shape=tuple(map(typical, shape_of(results[0]))),
        multiply_adds=typical(multiply_adds),
        moved_bytes=typical(sum(sizes.values())),
        formulas="" if is_static(*figures) else extents_as_text(figures),
    )


def multiply_adds_of(var: relax.Var, call: relax.Expr) -> int:
    """The multiply-adds of a convolution, a matmul or attention, at the typical sizes; else 0."""
    return typical(_multiply_adds(var, call))


def _multiply_adds(var: relax.Var, call: relax.Expr) -> Extent:
    if op_name(call) in (ops.CONV2D, ops.FLOAT_CONV2D):
        return math.prod(shape_of(var)) * math.prod(shape_of(call.args[1])[1:])
    if op_name(call) in (ops.MATMUL, ops.FLOAT_MATMUL):
        return math.prod(shape_of(var)) * shape_of(call.args[0])[-1]
    if op_name(call) == ops.BLOCK_MATMUL:
        length = shape_of(call.args[1])[1] * 32 // int(call.attrs["bits"])
        return math.prod(shape_of(var)) * length
    if op_name(call) == ops.ATTENTION:
        sizes = AttentionProblem.of([*map(shape_of, call.args)], **attributes_of(call))
        scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys
        return scores * (sizes.key_channels + sizes.value_channels)
    return 0


def with_layers(main: relax.Function, layer_of: Mapping[relax.Expr, Layer]) -> relax.Function:
    """Records the layer of each binding. The bindings of one layer share one object."""
    owners = [layer_of.get(var) for var, _ in bindings_of(main)]
    layers = {id(layer): layer for layer in owners if layer}
    numbers = {key: number for number, key in enumerate(layers)}
    stored = [*layers.values()], [numbers.get(id(layer)) for layer in owners]
    return main.with_attr(_ATTRIBUTE, json.dumps(stored, default=asdict))


def layers_of(main: relax.Function) -> dict[relax.Var, Layer]:
    """The counterpart of `with_layers`; empty for a function that was lowered some other way."""
    stored, numbers = json.loads(main.attrs.get(_ATTRIBUTE, "[[], []]"))
    layers = [Layer.from_json(layer) for layer in stored]
    return {
        var: layers[n]
        for (var, _), n in zip(bindings_of(main), numbers, strict=False)
        if n is not None
    }


def _precision(contraction: relax.Call) -> str:
    dtype = dtype_of(contraction.args[0])
    return "int8" if op_name(contraction) == ops.BLOCK_MATMUL and dtype == "int32" else dtype


def _short_name(call: relax.Expr | None) -> str:
    return op_name(call).rpartition(".")[2]


def _bytes_of(tensor: relax.Expr) -> Extent:
    return math.prod(shape_of(tensor)) * np.dtype(dtype_of(tensor)).itemsize
