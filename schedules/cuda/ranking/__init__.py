"""The template for the ops that list positions: top-k, non-maximum suppression and NonZero.

The ops' own loops run on one thread for each list. These kernels give the same lists, ties
included, with a block or a whole grid for each.
"""

from collections.abc import Callable
from functools import partial

from qcompile import ops
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.ranking import compaction, sorting, suppression
from qcompile.schedules.cuda.statements import call_written

_WRITERS: dict[str, Callable[[Epilogue], None]] = {
    ops.TOP_POSITIONS: sorting.write_top_positions,
    ops.TRUE_POSITIONS: compaction.write_true_positions,
    ops.SUPPRESS: suppression.write_suppress,
    ops.SUPPRESS_EACH: suppression.write_suppress_each,
}


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op not in _WRITERS:
        return Declined()
    kernel = group.kernel(program, group.op.rpartition(".")[2])
    epilogue, types = partial(Epilogue, group, kernel), Epilogue.types(group)
    outputs = call_written(kernel, types, lambda results: _WRITERS[group.op](epilogue(results)))
    return Lowered(outputs, "ranking")
