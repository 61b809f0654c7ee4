"""Decides when a size that depends on values gets its value: as soon as it is computed."""

from collections import defaultdict
from dataclasses import dataclass

from qcompile.codegen.plan.calls import Call, CallList, NestedRoutine
from qcompile.codegen.plan.memory import Block
from qcompile.graph.dims import SizeVariable, variables_of
from qcompile.graph.signature import Count, SizeCondition


@dataclass(frozen=True)
class Binding:
    """Gives a count's variable the value in `block`, then checks the conditions that needed it."""

    count: Count
    block: Block
    conditions: list[SizeCondition]


def with_bindings(work: CallList) -> tuple[list[Call | NestedRoutine], dict[int, list[Binding]]]:
    """The calls in an order that can run, and the bindings that precede each position.

    No tensor ties a call to the counts that it needs, so a rewrite may have moved it ahead of them.
    It then waits, and so do its readers.
    """
    if not work.counts:
        return work.calls, {}
    ordered: list[Call | NestedRoutine] = []
    bindings: dict[int, list[Binding]] = defaultdict(list)
    pending = _writers_of(work)  # those that have not run yet
    unbound = {count.variable for count in work.counts}

    def bind_what_is_counted() -> None:
        for count, block in work.counts.items():
            if count.variable in unbound and not pending[block]:
                unbound.remove(count.variable)
                due = [c for c in work.conditions if _completes(count.variable, c, unbound)]
                bindings[len(ordered)].append(Binding(count, block, due))

    def is_ready(position: int) -> bool:
        call = work.calls[position]
        written = all(n >= position for block in call.inputs for n in pending[block])
        return written and unbound.isdisjoint(variables_of(*call.sizes))

    bind_what_is_counted()
    waiting = _checked_counts_first(work)
    while waiting:
        waiting.remove(position := next(filter(is_ready, waiting)))
        ordered.append(work.calls[position])
        for block in ordered[-1].outputs:
            pending[block].remove(position)
        bind_what_is_counted()
    return ordered, bindings


def _writers_of(work: CallList) -> dict[Block, list[int]]:
    """The positions of the calls that write each block. Those of a concat each write a part."""
    writers = defaultdict(list)
    for position, call in enumerate(work.calls):
        for block in call.outputs:
            writers[block].append(position)
    return writers


def _checked_counts_first(work: CallList) -> list[int]:
    """The calls' positions, starting with those that compute the counts which conditions are about.

    A kernel may rely on such a condition without depending on the count: reshapes from [4] to
    [count] and on to [n] merge into one, whose reader takes n elements.
    """
    checked = variables_of(*(side for x in work.conditions for side in (x.left, x.right)))
    counts = {count.variable: block for count, block in work.counts.items()}
    writers = _writers_of(work)
    ranks: dict[int, int] = {}  # by a call's position, the first count that needs it
    for rank, (variable, block) in enumerate(counts.items()):
        pending = writers[block].copy() if variable in checked else []
        while pending:
            if (position := pending.pop()) not in ranks:
                ranks[position], call = rank, work.calls[position]
                sizes = (counts[each] for each in variables_of(*call.sizes) if each in counts)
                pending += (n for needed in (*call.inputs, *sizes) for n in writers[needed])
    return sorted(range(len(work.calls)), key=lambda n: ranks.get(n, len(counts)))


def _completes(
    variable: SizeVariable, condition: SizeCondition, unbound: set[SizeVariable]
) -> bool:
    needed = variables_of(condition.left, condition.right)
    return variable in needed and unbound.isdisjoint(needed)
