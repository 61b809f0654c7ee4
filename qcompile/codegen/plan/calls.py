"""What a function does at run time: kernel calls, copies, and the routines nested in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from qcompile.codegen.plan.memory import Block
from qcompile.graph import Extent
from qcompile.graph.signature import Count, SizeCondition
from qcompile.layers import Layer


@dataclass(frozen=True)
class BlockView:
    """The part of a block that one argument of a kernel is."""

    offset: int
    stride: int  # the bytes of the block's rows, if it has a part of each; otherwise 0


@dataclass(frozen=True)
class Call:
    layer: Layer  # one object for all of the layer's calls
    kernel: int
    inputs: tuple[Block, ...]
    outputs: tuple[Block, ...]
    sizes: tuple[Extent, ...] = ()  # that its kernel depends on
    views: Mapping[int, BlockView] = field(default_factory=dict)  # by their position in `blocks`

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class BlockCopy:
    source: Block
    target: Block
    bytes: Extent


@dataclass(kw_only=True)
class CallList:
    """The work of `main` or of a body, and the sizes that it binds and needs."""

    calls: list[Call | NestedRoutine] = field(default_factory=list)
    conditions: list[SizeCondition] = field(default_factory=list)
    counts: dict[Count, Block] = field(default_factory=dict)

    def walk(self) -> Iterator[Call | NestedRoutine]:
        """Its calls, with those of nested routines."""
        for call in self.calls:
            yield call
            if isinstance(call, NestedRoutine):
                yield from call.body.walk()

    def all_counts(self) -> dict[Count, Block]:
        bodies = (call.body for call in self.walk() if isinstance(call, NestedRoutine))
        return {count: block for each in (self, *bodies) for count, block in each.counts.items()}


@dataclass(frozen=True)
class NestedRoutine:
    """Runs `body` up to `length` times; `qc_nested` in c/tables.h.

    A branch is two of these, each of length 1. A carried value is double-buffered: the body reads
    one block and writes another, which is then copied back.
    """

    name: str
    body: CallList
    inputs: tuple[Block, ...]
    outputs: tuple[Block, ...]
    sizes: tuple[Extent, ...]  # that must be known before it starts
    length: Extent = 1
    reverse: bool = False
    test: tuple[Block, bool] | None = None  # a flag, and the value that each iteration needs
    first: Sequence[BlockCopy] = ()  # before the first iteration
    entries: Sequence[BlockCopy] = ()  # before each one, from its own entry of the source
    stacks: Sequence[BlockCopy] = ()  # after each one, to its own entry of the target
    following: Sequence[BlockCopy] = ()  # after the stacks: the next carried values, or results

    @property
    def lasting(self) -> tuple[Block, ...]:
        """The blocks that are in use from its start to its end."""
        targets = (copy.target for copy in (*self.first, *self.entries, *self.stacks))
        return *self.inputs, *self.outputs, *targets

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The `lasting` blocks, and those that the runtime copies after an iteration."""
        copies = *self.stacks, *self.following
        return *self.lasting, *(block for copy in copies for block in (copy.source, copy.target))


def simultaneous(copies: Sequence[BlockCopy]) -> list[BlockCopy]:
    """A sequence of copies that acts as if all of `copies` read their sources before any write."""
    needed = [copy for copy in copies if copy.source is not copy.target and copy.target.size]
    overwritten: set[Block] = set()
    saving, rest = [], []
    for copy in needed:
        source = copy.source
        if source in overwritten:
            saving.append(replace(copy, target=(source := Block(copy.bytes))))
        rest.append(replace(copy, source=source))
        overwritten.add(copy.target)
    return saving + rest
