"""The epilogue on accumulators that are in registers."""

import math
from collections.abc import Mapping, Sequence

import tvm_ffi
from tvm import ir, relax, te, tirx

from qcompile.graph import dtype_of, shape_of
from qcompile.ops.registry import extents, read_broadcast
from qcompile.ops.serial import Position, scratch
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.cpu.blockwise.statements import (
    Buffers,
    across_lanes,
    store_vector,
    vector,
)
from qcompile.schedules.cpu.depthwise.sliding.products import side_by_side
from qcompile.schedules.tir.vectors import element_of, lane_count


class PixelEpilogue:
    """A group's epilogue on one block of channels of several pixels, as one vector."""

    def __init__(self, group: Group, kernel: Kernel, accumulated: relax.Var) -> None:
        """`accumulated` is the call whose value the accumulators hold."""
        self._total = tirx.Var("total", dtype_of(accumulated))
        self._operands: dict[relax.Var, tuple[ir.Var, te.Tensor]] = {}

        def read(param: relax.Var) -> ir.Expr:
            tensor = kernel.read(param)
            if math.prod(shape_of(param)) == 1:
                return read_broadcast(tensor, [0] * len(group.shape))
            name = tirx.Var("operand", dtype_of(param))
            return self._operands.setdefault(param, (name, tensor))[0]

        known = {accumulated: self._total}
        self._elements = [group.evaluate(kernel, each, known, read) for each in group.results]
        # The operands that have a value for each of the results'.
        self.images = [x for _, x in self._operands.values() if extents(x) == group.shape]

    def write(
        self,
        buffers: Mapping[te.PlaceholderOp, ir.Var],
        results: Buffers,
        places: Sequence[Sequence[Position]],
        totals: Sequence[ir.Expr],
    ) -> None:
        """Finishes each of `totals`, which starts at that index of the results."""
        block, count = lane_count(totals[0]), sum(map(lane_count, totals))
        values = {self._total: totals} | {
            name: [_operand(buffers[tensor.op], place, block) for place in places]
            for name, tensor in self._operands.values()
        }
        gathered = {name: scratch(count, element_of(each[0])) for name, each in values.items()}
        for name, each in values.items():
            store_vector(gathered[name], side_by_side(each), 0)
        finished = [scratch(count, str(result.dtype)) for result in results]

        def stores(lane: ir.Expr) -> tirx.Stmt:
            pairs = zip(finished, self._elements, strict=True)
            body = tirx.stmt_seq(*(tirx.BufferStore(out, value, [lane]) for out, value in pairs))
            loads = {name: buffer[lane] for name, buffer in gathered.items()}
            return tvm_ffi.structural_map(body, [(ir.Var, lambda seen: loads.get(seen, seen))])

        across_lanes(0, count, stores)
        for result, out in zip(results, finished, strict=True):
            for n, place in enumerate(places):
                lanes = list(range(n * block, (n + 1) * block))
                store_vector(result, tirx.Shuffle([vector(out, 0, lanes=count)], lanes), *place)


def _operand(buffer: ir.Var, place: Sequence[Position], lanes: int) -> ir.Expr:
    shape = extents(buffer)
    aligned = zip(place[len(place) - len(shape) :], shape, strict=True)
    index = [0 if extent == 1 else i for i, extent in aligned]
    if shape[-1] == 1:
        return tirx.Broadcast(tirx.BufferLoad(buffer, index), lanes)
    return vector(buffer, *index, lanes=lanes)
