"""The cases in which a kernel handles elements one by one, for the compile report."""

import math
from collections.abc import Iterator

import numpy as np
from tvm import relax

from qcompile import ops
from qcompile.graph import dtype_of, op_name, shape_of
from qcompile.graph.dims import greatest, typical
from qcompile.ops.quantization import BYTES
from qcompile.schedules.core.group import Group, is_elementwise
from qcompile.schedules.cpu.generic import FEWEST_LANES, vector_axis
from qcompile.schedules.cpu.last_axes import POOLS, expression_for
from qcompile.schedules.cpu.reductions.resized_argmax import position_in
from qcompile.schedules.tir.planes import FEWEST_ROWS, WIDEST_ROW
from qcompile.schedules.tir.strided_loads import LONGEST_STRIDE
from qcompile.schedules.x86.tables import WIDE_ENTRIES, has_wide_tables
from qcompile.targets import Target

# Layers with fewer elements take no time either way.
_WORTH_NAMING = 1024
_FLOAT_SUMS = ops.ATTENTION, "relax.sum", ops.SUM_POOL, ops.RESAMPLE, ops.BLEND_ROWS, ops.CUMULATE


def scalar_reason(group: Group, target: Target) -> str:
    """Why the group is not fully vectorized; empty if it is."""
    shapes = [group.shape, *map(shape_of, group.operands[:1] if group.op else [])]
    if max(typical(math.prod(shape)) for shape in shapes) < _WORTH_NAMING:
        return ""
    return "; ".join(dict.fromkeys(_reasons(group, target)))


def _is_float_arithmetic(var: relax.Var, call: relax.Call) -> bool:
    computes = is_elementwise(call) or op_name(call) in _FLOAT_SUMS
    rounds = op_name(call) in (ops.QUANTIZE, ops.REQUANTIZE)
    return (rounds or computes) and dtype_of(call.args[0] if rounds else var) == "float32"


def _holds_table(dtype: str, target: Target) -> bool:
    is_wide = 8 * np.dtype(dtype).itemsize in WIDE_ENTRIES
    return dtype in BYTES or (is_wide and has_wide_tables(target.vector_bytes))


def _in_planes(group: Group, axis: int) -> bool:
    """Whether the input and the result, from `axis` on, are many short rows."""
    source = shape_of(group.operands[0])
    width = max(greatest(math.prod(shape[axis:])) for shape in (source, group.shape))
    return axis > 0 and typical(source[axis - 1]) >= FEWEST_ROWS and width <= WIDEST_ROW


def _reasons(group: Group, target: Target) -> Iterator[str]:
    for var, call in group.calls.items():
        if target.architecture == "armv7" and _is_float_arithmetic(var, call):
            yield "ARMv7's vectors flush subnormals, so its float arithmetic goes lane by lane"
        if op_name(call) == ops.LOOKUP and not _holds_table(dtype_of(var), target):
            yield "it looks up entries that are wider than a byte"
        divides = op_name(call) == "relax.divide" and "int" in dtype_of(var)
        if divides and target.architecture == "armv7":
            yield "it divides integers, which ARMv7's vectors cannot"
    if group.op in (ops.TOP_POSITIONS, ops.SUPPRESS, ops.SUPPRESS_EACH):
        yield "it ranks elements, with branches that depend on their values"
    if group.op == ops.TRUE_POSITIONS:
        yield "it lists positions, each in a place that depends on those before it"
    if group.op in (ops.SCATTER, ops.CUMULATE) and typical(group.shape[-1]) < FEWEST_LANES:
        yield "each element waits for an earlier one, and too few run side by side"
    if group.op in (ops.BLEND_ROWS, ops.ALIGN_REGIONS) and typical(group.shape[-1]) < FEWEST_LANES:
        yield "it gathers pixels that have too few channels to fill a vector"
    if group.anchor is None or not group.shape or not group.operands or expression_for(group):
        return
    if position_in(group) is not None:  # it looks up one float for all classes of a pixel
        return
    source, attributes = shape_of(group.operands[0]), group.attributes
    along = vector_axis(group.shape)
    if group.op in ("relax.take", ops.RESAMPLE):
        axis = attributes["axis"] % len(source)
        if along <= len(group.shape) - len(source) + axis and not _in_planes(group, axis):
            yield "it gathers along its last axes"
    strided = group.op == "relax.strided_slice" and attributes["kept"][along].step != 1
    if strided and not _in_planes(group, along):
        if along < len(group.shape) - 1 and math.prod(group.shape[along + 1 :]) != 1:
            yield "it slices short rows with a stride"
        elif abs(attributes["kept"][along].step) > LONGEST_STRIDE:
            yield f"it slices its last axis with a stride of more than {LONGEST_STRIDE}"
    padded = group.op in POOLS and any(attributes["padding"])
    if padded and along < len(group.shape) - 1:
        yield "it has padding, and too few channels to fill a vector"
