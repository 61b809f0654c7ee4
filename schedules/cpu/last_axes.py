"""The CPU's rule for groups that no template takes.

The generic schedule needs contiguous last axes. Some groups lack them only in their plain
expression, and get another one here:

- a gather by constant indices that form a few runs, such as reflected padding, joins slices;
- a strided slice of the last axes reads short rows, one for each result, which become planes;
- a padded pool over few channels reads a padded copy, so that no lane tests its position;
- a gather of blockwise weights has a vector for each word;
- elementwise ops join short rows (`short_rows.py`).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tvm import ir, relax, te

from qcompile import ops
from qcompile.graph import Shape, dims, dtype_of, shape_of
from qcompile.ops import DEFINITIONS
from qcompile.ops.movement import SizedRange
from qcompile.ops.reduction import lowest
from qcompile.ops.registry import compute, extents, read_broadcast
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel, Program
from qcompile.schedules.cpu import generic, short_rows
from qcompile.schedules.tir.planes import FEWEST_ROWS, WIDEST_ROW
from qcompile.schedules.tir.strided_loads import LONGEST_STRIDE

_MOST_RUNS = 8
POOLS = ops.MAX_POOL, ops.SUM_POOL


def lower(group: Group, program: Program) -> Sequence[relax.Expr]:
    if group.anchor is None:
        return short_rows.lower(group, program)
    kernel, outputs = generic.declare(group, program, expression_for(group))
    lanes = 32 // int(group.attributes["bits"]) if group.op == ops.BLOCK_TAKE else None
    return kernel.call(outputs, partial(generic.schedule, program.target, lanes=lanes))


def expression_for(group: Group) -> Callable[[Group, Kernel], te.Tensor] | None:
    """What replaces the anchor's plain expression, if anything does."""
    if _runs_of(group):
        return _joined_slices
    return _slice_of_rows if _slices_rows(group) else _pool_of_copy if _pads_first(group) else None


def _runs_of(group: Group) -> list[SizedRange]:
    if group.op != "relax.take":
        return []
    x, indices = group.operands
    return runs_in(shape_of(x), group.attributes["axis"], group.known_value(indices))


def runs_in(shape: Shape, axis: int, indices: np.ndarray | None) -> list[SizedRange]:
    """The evenly spaced runs in a last axis's gather; empty unless they are known, few and long."""
    is_last = axis % len(shape) == len(shape) - 1
    if indices is None or indices.ndim != 1 or not is_last or not isinstance(shape[-1], int):
        return []
    rest, runs = np.clip(indices, 0, shape[-1] - 1).astype(np.int64), list[SizedRange]()
    while rest.size and len(runs) < min(_MOST_RUNS, indices.size // generic.FEWEST_LANES**2):
        steps = np.diff(rest)
        step = int(steps[0]) if steps.size and abs(steps[0]) <= LONGEST_STRIDE else 1
        count = 1 + int(np.argmax(np.append(steps != step, True)))
        runs.append(SizedRange(int(rest[0]), count, step))
        rest = rest[count:]
    return [] if rest.size else runs


def _joined_slices(group: Group, kernel: Kernel) -> te.Tensor:
    x = group.tensor(kernel, group.operands[0])
    whole = [SizedRange(0, extent, 1) for extent in extents(x)[:-1]]
    cut = DEFINITIONS["relax.strided_slice"].expression
    parts = [cut(x, kept=[*whole, run]) for run in _runs_of(group)]
    return DEFINITIONS["relax.concat"].expression(*parts, axis=-1)


def _slices_rows(group: Group) -> bool:
    """Whether a slice's stride along the vectors cuts its input into whole, short rows."""
    if group.op != "relax.strided_slice" or group.operands[0] in group.calls or not group.shape:
        return False
    axis, shape = generic.vector_axis(group.shape), shape_of(group.operands[0])
    kept, inner = group.attributes["kept"][axis], math.prod(shape[axis + 1 :])
    if not dims.is_static(*shape) or kept.step < 2 or shape[axis] % kept.step:
        return False
    is_shuffled = inner == 1 and kept.step <= LONGEST_STRIDE
    return not is_shuffled and kept.step * inner <= WIDEST_ROW and len(kept) >= FEWEST_ROWS


def _slice_of_rows(group: Group, kernel: Kernel) -> te.Tensor:
    axis, shape = generic.vector_axis(group.shape), shape_of(group.operands[0])
    kept = group.attributes["kept"]
    step, (first, column) = kept[axis].step, divmod(kept[axis].start, kept[axis].step)
    x = kernel.read(
        group.operands[0], (*shape[:axis], shape[axis] // step, step, *shape[axis + 1 :])
    )

    def element(*i: ir.Expr) -> ir.Expr:
        at = [j * each.step + each.start for j, each in zip(i, kept, strict=True)]
        return x(*at[:axis], i[axis] + first, column, *at[axis + 1 :])

    return compute(group.shape, element, "slice")


def _pads_first(group: Group) -> bool:
    """Whether it is a padded pool over few channels, whose copy has rows that vectors can read."""
    if group.op not in POOLS or dims.greatest(group.shape[-1]) >= generic.FEWEST_LANES:
        return False
    padding, stride = group.attributes["padding"], group.attributes["strides"][1]
    in_rows = stride == 1 or (group.shape[-1] == 1 and stride <= LONGEST_STRIDE)
    return in_rows and dims.is_static(*padding) and any(padding)


def _pool_of_copy(group: Group, kernel: Kernel) -> te.Tensor:
    x, *zero = (group.tensor(kernel, operand) for operand in group.operands)
    top, left, bottom, right = group.attributes["padding"]
    fill = read_broadcast(zero[0], (0, 0, 0, 0)) if zero else lowest(dtype_of(group.operands[0]))
    widths = [0, 0, top, bottom, left, right, 0, 0]
    padded = DEFINITIONS["relax.nn.pad"].expression(x, widths, fill, "constant")
    copy = compute(extents(padded), lambda *i: padded(*i), generic.STORED)
    attributes = group.attributes | {"padding": (0, 0, 0, 0)}
    return DEFINITIONS[group.op].expression(copy, *zero, **attributes)
