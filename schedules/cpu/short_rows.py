"""Elementwise ops over short rows, whose broadcast operands keep vectors from spanning rows.

Such operands are first repeated in memory. Then several rows count as one long row, and the layer
runs in whole vectors without a shuffle.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import relax

from qcompile.graph import Shape, dims, dtype_of, shape_of
from qcompile.ops.registry import compute, read_broadcast, split_operands
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel, Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.tir.planes import FEW_PLANES, WIDEST_ROW
from qcompile.schedules.tir.strips import SHORT_VECTOR

# With fewer elements, the further kernels cost more than they save.
_FEWEST_ELEMENTS = 4096
_LONGEST_ROW = 2048
# An operand with one value for each row grows to the layer's size, and must then stay in cache.
_MOST_REPEATED_BYTES = 2**17


def lower(group: Group, program: Program) -> Sequence[relax.Expr]:
    """The generic rule, with short rows joined where that pays."""
    count = 1 if group.anchor is not None else _rows_to_join(group, program.target.vector_bytes)
    if count == 1:
        return generic.lower(group, program)
    merge = generic.axis_merger(group)
    *_, rows, width = merge(group.shape)

    def repeated(shape: Shape) -> Shape:
        *outer, own_rows, own_width = merged = merge(shape)
        if own_rows == own_width == 1:
            return merged
        return (*outer, count if own_rows == 1 else rows, width)

    def joined(shape: Shape) -> Shape:
        *outer, own_rows, own_width = whole = repeated(shape)
        return whole if own_width == 1 else (*outer, own_rows // count, count * width)

    arguments = dict(group.arguments)
    for param in dict.fromkeys(group.mapped_params):
        given, shape = merge(shape_of(param)), repeated(shape_of(param))
        if shape != given:
            arguments[param] = _repeat(group.kernel(program, "repeat"), param, given, shape)
    kernel = replace(group, arguments=arguments).kernel(program, "elementwise")
    outputs = group.finish(kernel, joined(group.shape), None, reshape=joined)
    return kernel.call(outputs, partial(generic.schedule, program.target))


def _repeat(kernel: Kernel, param: relax.Var, given: Shape, shape: Shape) -> relax.Expr:
    repeated = compute(shape, lambda *i: read_broadcast(kernel.read(param, given), i), "repeated")
    return kernel.call([repeated], partial(generic.schedule, kernel.program.target))[0]


def _bytes(tensor: relax.Expr) -> int:
    return np.dtype(dtype_of(tensor)).itemsize


def _rows_to_join(group: Group, vector_bytes: int) -> int:
    """The number of rows that fills vectors best; 1 if the rows are better left as they are."""
    merge = generic.axis_merger(group)
    shape, params = merge(group.shape), group.mapped_params
    tables = [table for call in group.calls.values() for table in split_operands(call)[1]]
    if len(shape) < 2 or not isinstance(shape[-1], int) or not set(tables).isdisjoint(params):
        return 1
    (*_, rows, width), elements = shape, math.prod(shape)
    lanes = vector_bytes // min(map(_bytes, group.results))
    ragged = width < WIDEST_ROW and width % SHORT_VECTOR
    if dims.typical(rows * width) < _FEWEST_ELEMENTS or not (ragged or 2 * width < lanes):
        return 1
    for param in params:
        *_, own_rows, own_width = merge(shape_of(param))
        fits = dims.greatest(elements) * _bytes(param) <= _MOST_REPEATED_BYTES
        if own_rows != 1 and own_width == 1 and not (fits and width > FEW_PLANES):
            return 1
    divisor = dims.known_divisor(rows)
    counts = [n for n in range(-(-lanes // width), _LONGEST_ROW // width) if divisor % n == 0]
    return min(counts, key=lambda n: -n * width % lanes / n, default=1)
