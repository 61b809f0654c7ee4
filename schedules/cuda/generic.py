"""The rule for any group: a thread for each element of each tensor that is not inlined."""

import math
from collections.abc import Sequence

from tvm import relax, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from qcompile.ops.registry import extents
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.cuda.threads import share_out


def lower(group: Group, program: Program) -> Sequence[relax.Expr]:
    kernel, outputs = generic.declare(group, program)
    return kernel.call(outputs, schedule)


def schedule(sch: s_tir.Schedule) -> None:
    kept = generic.inline(sch)
    # A reduction's thread goes on to its epilogue.
    if len(kept) > 1 and _is_epilogue_of(sch, kept[-1], kept[-2]):
        result, reduction = kept.pop(), kept.pop()
        sch.set_scope(reduction, 0, "local")
        _accumulate(sch, reduction, _threads(sch, result))
    for block in kept:
        thread_per_element(sch, block)


def thread_per_element(sch: s_tir.Schedule, block: SBlockRV) -> None:
    """Gives each element a thread, which reduces in order and accumulates in a register."""
    if sch.get(block).init is None:
        _threads(sch, block)
    else:
        _accumulate(sch, block, _threads(sch, sch.cache_write(block, 0, "local")))


def _is_epilogue_of(sch: s_tir.Schedule, result: SBlockRV, reduction: SBlockRV) -> bool:
    last, before = sch.get(result), sch.get(reduction)
    sizes = {math.prod(extents(block.writes[0].source)) for block in (last, before)}
    readers = [sch.get(reader).name_hint for reader in sch.get_consumers(reduction)]
    only_reader = readers == [last.name_hint] == ["result0"]
    return before.init is not None and only_reader and len(sizes) == 1


def _threads(sch: s_tir.Schedule, block: SBlockRV) -> LoopRV:
    loops = [loop for loop in sch.get_loops(block) if sch.get(loop).kind == tirx.ForKind.SERIAL]
    return share_out(sch, *(loops or [sch.add_unit_loop(block)]))


def _accumulate(sch: s_tir.Schedule, block: SBlockRV, thread: LoopRV) -> None:
    sch.compute_at(block, thread, preserve_unit_loops=True)
    reduced = sum(var.iter_type == tirx.IterVar.CommReduce for var in sch.get(block).iter_vars)
    sch.decompose_reduction(block, sch.get_loops(block)[-reduced])
