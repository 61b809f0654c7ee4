"""Decides which tensors lie inside others, so that concats and slices need no copies.

In a lowered function the parts of a concat lie in its result, and a slice lies in its source. Each
has a copy kernel beside it (`schedules/cpu/views.py`). A copy is left out by placing one of its two
tensors on the other, if every kernel that uses that tensor can follow the resulting stride.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import tvm
from tvm import ir, relax, tirx

from qcompile import graph
from qcompile.codegen.plan.calls import BlockView
from qcompile.graph import Extent
from qcompile.graph.bodies import CONTROL_OPS, RESULT
from qcompile.graph.tensors import shape_in
from qcompile.ops.movement import slices_of
from qcompile.schedules.cpu.attention.append import IN_PLACE
from qcompile.schedules.cpu.views import CONCAT, COPY, SLICE
from qcompile.schedules.tir.sizes import sizes_of
from qcompile.schedules.tir.strides import needs_adjacent_rows, with_stride

# The binding that gives a tensor its memory, and which of its results that is.
Origin = tuple[relax.Expr, int]
_CALL = "relax.call_tir"


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies in `home`, in bytes. Without gaps, its `row` and `stride` are 0."""

    home: Origin
    offset: int = 0
    row: int = 0
    stride: int = 0

    def within(self, outer: "_Place") -> "_Place | None":
        """The same place, given that of its home. None if no one stride describes it."""
        if not outer.row:
            return _Place(outer.home, outer.offset + self.offset, self.row, self.stride)
        if not self.row and not self.offset % outer.row:
            return replace(outer, offset=outer.offset + self.offset // outer.row * outer.stride)
        if self.stride != outer.row:
            return None
        return _Place(outer.home, outer.offset + self.offset, self.row, outer.stride)


class TensorViews:
    """The places of one function's tensors.

    `counts` are its results that bind sizes in mid-call.
    """

    def __init__(
        self,
        module: tvm.IRModule,
        function: relax.Function,
        origin: Callable[[relax.Expr], Origin],
        counts: Sequence[relax.Expr],
    ) -> None:
        self._module, self._origin = module, origin
        self._bindings = dict(graph.bindings_of(function))
        self._places: dict[Origin, _Place] = {}
        self._bytes: dict[Origin, Extent] = {}
        self._parts: dict[Origin, list[Origin]] = defaultdict(list)
        self._users: dict[Origin, list[tuple[relax.Var, int]]] = defaultdict(list)
        self._fixed: dict[Origin, str] = {}  # why a tensor needs memory of its own
        self._why_dense = cache(
            lambda symbol, *layout: needs_adjacent_rows(module[symbol], *layout)
        )
        self.elided: set[relax.Var] = set()
        self.reasons: dict[relax.Var, str] = {}  # for each copy that stays
        for var, value in self._bindings.items():
            if graph.op_name(value) in (CONCAT, SLICE):
                self._note_parts(var, value)
        if self._places:
            self._note_uses(graph.results_of(function))
            self._elide_copies([self._ancestors(count) for count in counts])

    def home_of(self, origin: Origin) -> Origin | None:
        """The tensor with memory of its own that this one lies in, if it lies in any."""
        place = self._resolved(origin)
        return place.home if place and origin in self._places else None

    def applied(self, var: relax.Var) -> tuple[tirx.PrimFunc, dict[int, BlockView]]:
        """A call's kernel with its arguments' strides, and the views among those arguments."""
        function, views = self._module[self._bindings[var].args[0]], {}
        for n, origin in enumerate(self._arguments(var)):
            if origin not in self._places:
                continue
            place, size = self._resolved(origin), _element_bytes(function.params[n])
            assert place
            if place.row:
                function = with_stride(function, n, place.row // size, place.stride // size)
            in_each_row = self._bytes[origin] * place.stride == self._bytes[place.home] * place.row
            views[n] = BlockView(place.offset, place.stride if in_each_row else 0)
        return function, views

    def _arguments(self, var: relax.Var) -> list[Origin]:
        results = range(len(tensor_types(var)))
        return [
            *map(self._origin, self._bindings[var].args[1].fields),
            *((var, n) for n in results),
        ]

    def _place(self, origin: Origin, place: _Place) -> None:
        self._places[origin] = place
        self._parts[place.home].append(origin)

    def _note_parts(self, var: relax.Var, call: relax.Call) -> None:
        size, operands = np.dtype(graph.dtype_of(var)).itemsize, graph.operands_of(call)

        def place(part: relax.Expr, whole: relax.Expr, start: int) -> int:
            (rows, length), (_, stride) = graph.shape_of(part), graph.shape_of(whole)
            gaps = (
                (int(length) * size, int(stride) * size) if rows != 1 and length != stride else ()
            )
            self._place(self._origin(part), _Place(self._origin(whole), start * size, *gaps))
            self._bytes |= {self._origin(x): bytes_of(x.ty) for x in (part, whole)}
            return start + int(length)

        if graph.op_name(call) == SLICE:
            place(var, operands[0], int(slices_of(call)[1].start))
            return
        end = 0
        for part in operands:
            end = place(part, var, end)

    def _note_uses(self, results: Sequence[relax.Expr]) -> None:
        at_load: set[relax.Expr] = set()
        for var, value in self._bindings.items():
            name, operands = graph.op_name(value), graph.operands_of(value)
            if name == _CALL:
                arguments, kernel = self._arguments(var), self._module[value.args[0]]
                for n, origin in enumerate(arguments):
                    self._users[origin].append((var, n))
                sources = [x for x, _ in arguments if not x.same_as(var)]
                known = all(x in at_load or isinstance(x, ir.GenericConst) for x in sources)
                if known and not sizes_of(kernel) and (var, 0) not in self._places:
                    at_load.add(var)
                    self._fixed |= dict.fromkeys(arguments, "is a constant")
                if IN_PLACE in kernel.attrs:
                    self._fixed |= dict.fromkeys([arguments[0], (var, 0)], "is a cache")
            elif name in CONTROL_OPS and name != RESULT:
                self._fixed |= dict.fromkeys(
                    map(self._origin, operands), "enters a loop or a branch"
                )
            elif name == "relax.reshape" and bytes_of(var.ty) != bytes_of(operands[0].ty):
                self._fixed[self._origin(var)] = "has a size that only the call checks"
        self._fixed |= dict.fromkeys(map(self._origin, results), "is an output")

    def _ancestors(self, tensor: relax.Expr) -> set[relax.Expr]:
        found = {tensor}
        for var, value in reversed(self._bindings.items()):
            if var in found:
                is_call = graph.op_name(value) == _CALL
                found.update(value.args[1].fields if is_call else graph.operands_of(value))
        return found

    def _elide_copies(self, before_counts: Sequence[set[relax.Expr]]) -> None:
        """Concats go first, from the last, so that a tensor's stride is known before its parts'."""
        copies = [
            (var, *self._arguments(var))
            for var, value in self._bindings.items()
            if graph.op_name(value) == _CALL and COPY in self._module[value.args[0]].attrs
        ]
        into_concats = [copy for copy in reversed(copies) if copy[2] in self._places]
        of_slices = [copy for copy in copies if copy[2] not in self._places]
        for var, source, target in into_concats:
            # The order of calls around a count goes by whole blocks. So a reader of one part waits
            # for the others, which is harmless only if each count needs them anyway.
            if all(self._places[target].home[0] in needed for needed in before_counts):
                self._try(var, source, target)
            else:
                self.reasons[var] = "it need not come before a size that depends on values"
        for var, source, target in of_slices:
            self._try(var, target, source)

    def _try(self, copy: relax.Var, moved: Origin, onto: Origin) -> None:
        if reason := self._why_fixed(moved):
            self.reasons[copy] = f"{_name(moved)} {reason}"
            return
        self._place(moved, _Place(onto))
        self._bytes[moved] = self._bytes[onto]
        self.elided.add(copy)
        if reason := next(self._conflicts(moved), ""):
            del self._places[moved], self._parts[onto][-1]
            self.elided.remove(copy)
            self.reasons[copy] = reason

    def _why_fixed(self, origin: Origin) -> str:
        if origin in self._places:
            return "already lies in another concat"
        if graph.op_name(self._bindings.get(origin[0])) not in (_CALL, CONCAT):
            return "is not computed by a kernel"
        return self._fixed.get(origin, "")

    def _conflicts(self, origin: Origin) -> Iterator[str]:
        """What speaks against the present places of a tensor and of those in it."""
        place = self._resolved(origin)
        if place is None or (place.row and self._bytes[origin] % place.row != 0):
            yield f"{_name(origin)} would have two strides"
            return
        for var, n in self._users[origin] if place.row else ():
            symbol = self._bindings[var].args[0]
            row = place.row // _element_bytes(self._module[symbol].params[n])
            if var not in self.elided and (reason := self._why_dense(symbol, n, row)):
                yield f"the kernel of {var.name!r} {reason}"
        for part in self._parts[origin]:
            yield from self._conflicts(part)

    def _resolved(self, origin: Origin) -> _Place | None:
        if origin not in self._places:
            return _Place(origin)
        outer = self._resolved(self._places[origin].home)
        return outer and self._places[origin].within(outer)


def _name(origin: Origin) -> str:
    return repr(origin[0].name) if isinstance(origin[0], relax.Var) else "a constant"


def _element_bytes(buffer: ir.Var) -> int:
    return np.dtype(str(buffer.dtype)).itemsize


def tensor_types(var: relax.Var) -> list[relax.TensorType]:
    return [var.ty] if isinstance(var.ty, relax.TensorType) else list(var.ty.fields)


def bytes_of(ty: relax.TensorType) -> Extent:
    return math.prod(shape_in(ty)) * np.dtype(str(ty.dtype)).itemsize
