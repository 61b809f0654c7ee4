"""Depth-first tiling: runs successive kernels a few rows at a time, so tensors stay in cache.

A *task* of a depth-first group is a range of its last kernel's iterations, together with the
iterations of the earlier kernels that those need. A tensor that only the group uses is never stored
whole: each thread keeps a few rows of it in a *line buffer*, and passes the kernels a shifted base
address, so that their indices land in that buffer. A thread keeps the rows that successive tasks
share, so rows are computed twice only where two threads meet. The kernels do not change, so neither
do the bits.

Each layer has a `DepthFirstRule`, which the tuner may set. A group's layers all have the same.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from tvm import tirx

from qcompile.codegen.plan.calls import Call
from qcompile.codegen.plan.footprints import Span, footprints
from qcompile.codegen.plan.memory import Block, MemorySpace, aligned
from qcompile.codegen.plan.stages import ALIGNMENT, BuiltKernel
from qcompile.layers import Layer
from qcompile.schedules.core.settings import DepthFirstRule

_MOST_CALLS = 8
_MORE_TASKS = 1, 4, 16  # multiples of the rule's fewest tasks, to try until a group fits the cache
# Costs for each byte, in multiply-adds.
_TRAFFIC = 8  # to write it beyond a core's own caches, and read it back
_EPILOGUE = 16  # to compute it from an accumulator, in the epilogue


@dataclass(frozen=True)
class LineBuffer:
    block: Block  # its place in a thread's scratch memory
    # Three byte offsets into the tensor for each task: where the buffer starts, and the start and
    # end of the bytes that the previous task left in the buffer and that this one needs.
    offsets: np.ndarray


@dataclass(frozen=True)
class DepthFirstGroup:
    ranges: np.ndarray  # [task, call]: the range of iterations to run, as begin and end
    line_buffers: Mapping[Block, LineBuffer]  # keyed by the tensors that they replace

    @property
    def tasks(self) -> int:
        return len(self.ranges)

    @property
    def length(self) -> int:
        return self.ranges.shape[1]


class DepthFirstPlanner:
    """Finds the groups that save the most, by a model of memory traffic and recomputation."""

    def __init__(
        self,
        footprints_of: Callable[[int], list[Span]],
        rule_for: Callable[[Layer], DepthFirstRule],
        threads: int,
    ) -> None:
        self._footprints, self._rule_for, self._threads = footprints_of, rule_for, threads

    def groups(
        self, calls: Sequence[Call], live_out: Sequence[Block]
    ) -> dict[int, DepthFirstGroup]:
        """The best depth-first groups, keyed by the position of their first call."""
        last_use = {block: n for n, call in enumerate(calls) for block in call.blocks}
        last_use |= dict.fromkeys(live_out, len(calls))
        # Dynamic programming: best[n] is the saving and the groups for the first n calls.
        best: list[tuple[float, dict[int, DepthFirstGroup]]] = [(0, {})]
        for end in range(len(calls)):
            options, rule = [best[end]], self._rule_for(calls[end].layer)
            for start in self._starts(calls, end, last_use, rule):
                if group := self._fitted(calls[start : end + 1], rule):
                    saving = self._saving(calls[start : end + 1], group, rule)
                    options.append((best[start][0] + saving, best[start][1] | {start: group}))
            best.append(max(options, key=lambda option: option[0]))
        return best[-1][1]

    def _starts(
        self, calls: Sequence[Call], end: int, last_use: Mapping[Block, int], rule: DepthFirstRule
    ) -> Iterator[int]:
        """The positions at which a group that ends at `end` could start.

        Only the last call's results may be used outside the group, and one of the others must be
        large enough to crowd the cache.
        """
        has_large_tensor = False
        for start in range(end - 1, max(-1, end - _MOST_CALLS), -1):
            if not rule.cache_bytes or self._rule_for(calls[start].layer) != rule:
                return
            results = calls[start].outputs
            private = all(block.size and block.space == MemorySpace.ARENA for block in results)
            if not private or not all(start < last_use[block] <= end for block in results):
                return
            has_large_tensor |= bool(_crowding(calls[start], calls[start + 1], rule))
            if has_large_tensor and _owns_its_results(calls, start, end):
                yield start

    def _fitted(self, calls: Sequence[Call], rule: DepthFirstRule) -> DepthFirstGroup | None:
        """The group with the fewest tasks that balance the threads and fit the cache, if any."""
        if any(call.sizes for call in calls):
            return None
        spans = [_in_blocks(call, self._footprints(call.kernel)) for call in calls]
        if not all(spans):
            return None
        constant = MemorySpace.CONSTANTS, MemorySpace.PACKED
        weights = {b for call in calls for b in call.inputs if b.space in constant}
        room, extent = _room(rule) - sum(b.size for b in weights), len(spans[-1][0].low)
        fewest = rule.tasks_per_thread * max(4, self._threads)
        for tasks in sorted({min(extent, n * fewest) for n in _MORE_TASKS}):
            ranges, hulls = _infer_ranges(calls, spans, tasks)
            least = {block: int((span.high - span.low).max()) + 1 for block, span in hulls.items()}
            if (slack := room / sum(least.values())) >= 1:
                # In a larger line buffer, the rows that tasks share are moved less often.
                sizes = {b: min(b.size, int(size * min(slack, 2))) for b, size in least.items()}
                return DepthFirstGroup(
                    ranges, {b: _line_buffer(hulls[b], size) for b, size in sizes.items()}
                )
        return None

    def _saving(self, calls: Sequence[Call], group: DepthFirstGroup, rule: DepthFirstRule) -> float:
        """In multiply-adds: the traffic saved, less the time that threads lose to the busiest."""
        crowding = {block for pair in pairwise(calls) for block in _crowding(*pair, rule)}
        bytes_saved = sum(block.size - group.line_buffers[block].block.size for block in crowding)
        if rule.eager:
            return bytes_saved * _TRAFFIC
        shares = np.array_split(group.ranges, min(self._threads, group.tasks))
        runs = np.array([share[-1, :, 1] - share[0, :, 0] for share in shares])
        extents = group.ranges[-1, :, 1]
        costs = np.array([_cost(call) for call in calls]) / extents
        tiled = (runs @ costs).max()
        untiled = np.ceil(extents / self._threads) @ costs
        return bytes_saved * _TRAFFIC - (tiled - untiled) * self._threads


def kernel_footprints(
    functions: Sequence[tirx.PrimFunc], kernels: Sequence[BuiltKernel]
) -> Callable[[int], list[Span]]:
    """Gives a kernel's footprints by its number, and works them out once for all variants."""
    return cache(lambda n: _footprints_of_one_stage(functions[n], kernels[n]))


def _room(rule: DepthFirstRule) -> int:
    """Line buffers and weights leave half of the cache to the group's inputs and outputs."""
    return rule.cache_bytes // 2


def _crowding(call: Call, following: Call, rule: DepthFirstRule) -> list[Block]:
    """The results that are worth keeping out of memory.

    A model's input is converted inside the first layer even if it is small. That is bound by
    memory, which the layer's arithmetic then overlaps, and the threads need not meet in between.
    """
    reads_input = any(block.space >= MemorySpace.CALLER for block in call.inputs)
    converts = reads_input and not call.layer.multiply_adds and following.layer.multiply_adds > 0
    return [block for block in call.outputs if block.size > _room(rule) // (32 if converts else 2)]


def _owns_its_results(calls: Sequence[Call], start: int, end: int) -> bool:
    """Whether the group writes all parts of each concat within it, and views them row by row."""
    within = {block for call in calls[start:end] for block in call.outputs}
    viewed = [(call.blocks[n], x) for call in calls[start : end + 1] for n, x in call.views.items()]
    if not (own := [view for block, view in viewed if block in within]):
        return True
    earlier = (block for call in calls[:start] for block in call.outputs)
    return all(view.stride for view in own) and within.isdisjoint(earlier)


def _in_blocks(call: Call, spans: list[Span]) -> list[Span]:
    """The footprints of views, widened to the whole rows of their blocks."""
    strides = (call.views[n].stride or 1 if n in call.views else 1 for n in range(len(spans)))
    return [
        Span(span.low // stride * stride, (span.high // stride + 1) * stride - 1)
        for span, stride in zip(spans, strides, strict=True)
    ]


def _cost(call: Call) -> float:
    return call.layer.multiply_adds + _EPILOGUE * sum(block.size for block in call.outputs)


def _footprints_of_one_stage(function: tirx.PrimFunc, kernel: BuiltKernel) -> list[Span]:
    """The footprints, or none unless the kernel was built as just its one parallel loop."""
    spans = footprints(function) or []
    extents = [launch.extent for launch in kernel.launches]
    return spans if spans and extents == [len(spans[0].low)] and not kernel.scratch_bytes else []


def _infer_ranges(
    calls: Sequence[Call], spans: Sequence[Sequence[Span]], tasks: int
) -> tuple[np.ndarray, dict[Block, Span]]:
    """Bounds inference, backwards from the last kernel.

    Returns each task's iterations, and the bytes that it touches of the tensors within the group.
    """
    within = {block for call in calls[:-1] for block in call.outputs}
    hulls: dict[Block, Span] = {}
    ranges: list[np.ndarray] = []
    for call, touched in zip(calls[::-1], spans[::-1], strict=True):
        extent = len(touched[0].low)
        if not ranges:
            ends = extent * np.arange(tasks + 1) // tasks
            begin, end = ends[:-1], ends[1:]
        else:
            written = [
                (w, hulls[b])
                for w, b in zip(touched[len(call.inputs) :], call.outputs, strict=True)
            ]
            begin = np.min([np.searchsorted(w.high, read.low) for w, read in written], 0)
            end = np.max([np.searchsorted(w.low, read.high, "right") for w, read in written], 0)
        ranges.append(np.stack([begin, end], 1))
        for block, span in zip(call.blocks, touched, strict=True):
            if block in within:
                low, high = span.low[begin] // ALIGNMENT * ALIGNMENT, span.high[end - 1]
                other = hulls.get(block, Span(low, high))
                hulls[block] = Span(np.minimum(low, other.low), np.maximum(high, other.high))
    return np.stack(ranges[::-1], 1), hulls


def _line_buffer(hull: Span, size: int) -> LineBuffer:
    """A line buffer of `size` bytes, which slides only when a task's bytes do not fit."""
    offsets, start, written = [], 0, 0
    for low, high in zip(hull.low.tolist(), hull.high.tolist(), strict=True):
        start = start if high < start + size else low
        offsets.append((start, low, max(low, written)))
        written = high + 1
    return LineBuffer(Block(aligned(size), MemorySpace.THREAD), np.array(offsets))
