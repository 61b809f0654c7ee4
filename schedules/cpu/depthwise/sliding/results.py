"""The epilogue on accumulators that are in registers."""

import math
from collections.abc import Callable, Mapping, Sequence

import tvm_ffi
from tvm import ir, relax, te, tirx

from qcompile import ops
from qcompile.graph import dtype_of, op_name, operands_of, shape_of
from qcompile.ops.registry import extents, read_broadcast
from qcompile.ops.serial import Position, scratch
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.cpu.blockwise.statements import Buffers, across_lanes, store_vector, vector
from qcompile.schedules.cpu.depthwise.sliding.control import unrolled_loop
from qcompile.schedules.cpu.depthwise.sliding.layout import WindowSweep
from qcompile.schedules.cpu.depthwise.sliding.products import side_by_side
from qcompile.schedules.tir.vectors import element_of, lane_count, pieces
from qcompile.targets import Target

_NARROW_BYTES = 16
_Pixel = tuple[int, Position]


class PixelEpilogue:
    """Part of a group's epilogue on one block of channels of several pixels, as one vector."""

    def __init__(
        self, group: Group, kernel: Kernel, given: relax.Var, results: Sequence[relax.Var]
    ) -> None:
        """It computes the calls `results` from the value of the call `given`."""
        self.dtype = dtype_of(given)
        self._given = tirx.Var("given", self.dtype)
        self._operands: dict[relax.Var, tuple[ir.Var, te.Tensor]] = {}

        def read(param: relax.Var) -> ir.Expr:
            tensor = kernel.read(param)
            if math.prod(shape_of(param)) == 1:
                return read_broadcast(tensor, [0] * len(group.shape))
            name = tirx.Var("operand", dtype_of(param))
            return self._operands.setdefault(param, (name, tensor))[0]

        known = {given: self._given}
        self._elements = [group.evaluate(kernel, each, known, read) for each in results]
        # The operands that have a value for each of the results'.
        self.images = [x for _, x in self._operands.values() if extents(x) == group.shape]

    def apply(
        self,
        buffers: Mapping[te.PlaceholderOp, ir.Var],
        places: Sequence[Sequence[Position]],
        blocks: Sequence[ir.Expr],
    ) -> list[list[ir.Expr]]:
        """Each result for each of `blocks`, which starts at that index of the group's results."""
        block, count = lane_count(blocks[0]), sum(map(lane_count, blocks))
        values = {self._given: blocks} | {
            name: [_operand(buffers[tensor.op], place, block) for place in places]
            for name, tensor in self._operands.values()
        }
        gathered = {name: scratch(count, element_of(each[0])) for name, each in values.items()}
        for name, each in values.items():
            store_vector(gathered[name], side_by_side(each), 0)
        finished = [scratch(count, str(element.ty)) for element in self._elements]

        def stores(lane: ir.Expr) -> tirx.Stmt:
            pairs = zip(finished, self._elements, strict=True)
            body = tirx.stmt_seq(*(tirx.BufferStore(out, value, [lane]) for out, value in pairs))
            loads = {name: buffer[lane] for name, buffer in gathered.items()}
            return tvm_ffi.structural_map(body, [(ir.Var, lambda seen: loads.get(seen, seen))])

        across_lanes(0, count, stores)
        return [pieces(vector(out, 0, lanes=count), block) for out in finished]


def deferred_lookup(group: Group, target: Target) -> relax.Var | None:
    """The index of a lookup from which on the epilogue waits for a loop of its own, if any.

    A table of 256 bytes takes sixteen narrow registers, which a sweep cannot spare.
    """
    if target.vector_bytes > _NARROW_BYTES:
        return None
    indices = (call.args[0] for call in group.calls.values() if op_name(call) == ops.LOOKUP)
    return next((x for x in indices if x in group.calls and not _bypasses(group, x)), None)


def _bypasses(group: Group, middle: relax.Var) -> bool:
    """Whether a result depends on the anchor other than by way of `middle`."""
    needed = set(group.results)
    for var, call in reversed(group.calls.items()):
        if var in needed and not var.same_as(middle):
            needed.update(operands_of(call))
    return group.anchor in needed


class ResultWriter:
    """Takes the accumulators of one sweep to the results. A pixel is a phase and a column."""

    def __init__(
        self,
        epilogues: Sequence[PixelEpilogue],
        buffers: Mapping[te.PlaceholderOp, ir.Var],
        results: Buffers,
        sweep: WindowSweep,
        columns: int,
        place: Callable[[int, Position], Sequence[Position]],
    ) -> None:
        """`place` gives the index of the results at which a pixel's block starts."""
        self._first, *self._second = epilogues
        self._buffers, self._results, self._place = buffers, results, place
        self._sweep, self._columns = sweep, columns
        if self._second:
            self._waiting = scratch(columns * sweep.phases * sweep.block, self._second[0].dtype)

    def finish(self, pixels: Sequence[_Pixel], accumulators: Sequence[ir.Expr]) -> None:
        if not self._second:
            self._store(self._first, pixels, accumulators)
            return
        (blocks,) = self._first.apply(self._buffers, self._places(pixels), accumulators)
        for pixel, block in zip(pixels, blocks, strict=True):
            store_vector(self._waiting, block, self._slot(pixel))

    def finish_sweep(self) -> None:
        """Runs the second part of the epilogue, if there is one."""
        sweep, together = self._sweep, self._sweep.finished_together
        step = together // math.gcd(together, sweep.phases)

        def of_columns(first: Position, count: int) -> None:
            pixels = [(phase, first + n) for n in range(count) for phase in range(sweep.phases)]
            size = 1 if len(pixels) % together else together
            for start in range(0, len(pixels), size):
                own = pixels[start : start + size]
                run = vector(self._waiting, self._slot(own[0]), lanes=size * sweep.block)
                blocks = pieces(run, sweep.block)
                self._store(self._second[0], own, blocks)

        if self._second:
            whole, rest = divmod(self._columns, step)
            if whole:
                unrolled_loop(whole, 1, lambda n: of_columns(n * step, step))
            of_columns(whole * step, rest)

    def _places(self, pixels: Sequence[_Pixel]) -> list[Sequence[Position]]:
        return [self._place(*pixel) for pixel in pixels]

    def _slot(self, pixel: _Pixel) -> Position:
        return (pixel[1] * self._sweep.phases + pixel[0]) * self._sweep.block

    def _store(
        self, epilogue: PixelEpilogue, pixels: Sequence[_Pixel], blocks: Sequence[ir.Expr]
    ) -> None:
        places = self._places(pixels)
        values = epilogue.apply(self._buffers, places, blocks)
        for result, own in zip(self._results, values, strict=True):
            for place, block in zip(places, own, strict=True):
                store_vector(result, block, *place)


def _operand(buffer: ir.Var, place: Sequence[Position], lanes: int) -> ir.Expr:
    shape = extents(buffer)
    aligned = zip(place[len(place) - len(shape) :], shape, strict=True)
    index = [0 if extent == 1 else i for i, extent in aligned]
    if shape[-1] == 1:
        return tirx.Broadcast(tirx.BufferLoad(buffer, index), lanes)
    return vector(buffer, *index, lanes=lanes)
