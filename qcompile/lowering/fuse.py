"""Groups ops into the functions that become kernels. Bit-exact: every op still rounds as alone.

An op that is not elementwise starts a group. An elementwise op joins the latest group that it reads
from, if that has its shape, so bias, requantization, activation and a residual add end up in the
convolution before them. Dequantizing or widening bytes is cheaper than storing the result, so each
reader repeats it. An image that comes in planes is quantized by the op that interleaves them.
Reductions along rows join each other, which makes one group of a softmax or a layer norm.
On a CPU an arg-max joins the resample before it, if nothing else needs the resized tensor.
On a GPU a float convolution or matmul widens its own 16-bit weights.
Reshapes are free and stay in `main`. Ops on constants alone form groups that run at load.
Ops on sizes alone form groups that run first, so that they split no epilogue.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto

import tvm
from tvm import ir, relax

from qcompile import ops
from qcompile.errors import internal_errors
from qcompile.graph import (
    GraphBuilder,
    Shape,
    bindings_of,
    dims,
    dtype_of,
    op_name,
    operands_of,
    results_of,
    shape_of,
    size_variables_of,
    with_operands,
)
from qcompile.graph.bodies import CONTROL_OPS, functions_of
from qcompile.graph.building import symbol_for
from qcompile.graph.dims import greatest
from qcompile.ops.movement import RESHAPE
from qcompile.ops.quantization import QUANTIZED_TYPES
from qcompile.ops.registry import split_operands
from qcompile.passes.analysis.axes import PERMUTE
from qcompile.passes.rewrite import calls_of, readers_of
from qcompile.schedules.core.group import is_elementwise
from qcompile.schedules.cpu.reductions import resized_argmax
from qcompile.schedules.cpu.reductions.rows import reduces_rows
from qcompile.schedules.tir.planes import FEW_PLANES

# Keeps a kernel's expression, and the time to compile it, in bounds.
_MOST_CALLS = 32

# The templates for these ops read each element many times, so their operands are never fused in.
_TEMPLATED = (
    ops.CONV2D,
    ops.MATMUL,
    ops.FLOAT_CONV2D,
    ops.FLOAT_MATMUL,
    ops.APPEND,
    ops.ATTENTION,
    ops.BLOCK_MATMUL,
    ops.QUANTIZE_BLOCKS,
)
# These stay in the enclosing function, and read their operands from memory.
_UNFUSED = RESHAPE, *CONTROL_OPS
_WIDENING = ops.DEQUANTIZE, "relax.astype"


class _Phase(IntEnum):
    """When a tensor can be computed: at load, from the inputs' sizes, or from their values."""

    LOAD = auto()
    SIZES = auto()
    VALUES = auto()


@dataclass(eq=False)
class _Group:
    shape: Shape
    position: int
    calls: dict[relax.Var, relax.Call] = field(default_factory=dict)
    open: bool = True
    reduces_rows: bool = False

    def admits(self, call: relax.Call) -> bool:
        if not self.open or len(self.calls) >= _MOST_CALLS:
            return False
        if ops.ATTENTION in map(op_name, self.calls.values()):  # its template has no epilogue
            return False
        if reduces_rows(call):
            alike = self.reduces_rows or all(map(is_elementwise, self.calls.values()))
            return alike and shape_of(call.args[0]) == self.shape
        per_row = self.reduces_rows and shape_of(call) == (*self.shape[:-1], 1)
        return is_elementwise(call) and (per_row or shape_of(call) == self.shape)

    def operands(self) -> Iterator[relax.Expr]:
        """The tensors that it reads from memory, which may include one that it recomputes later."""
        computed = set()
        for var, call in self.calls.items():
            yield from (t for t in operands_of(call) if t not in computed)
            computed.add(var)


def _quantized_images(function: relax.Function) -> set[relax.Var]:
    """The quantized inputs whose only reader moves a few channels to the last axis."""
    calls, readers = calls_of(function), readers_of(function)
    moved = (
        call.args[0]
        for call in calls.values()
        if op_name(call) == PERMUTE and greatest(math.prod(shape_of(call)[-1:])) <= FEW_PLANES
    )
    return {
        x
        for x in moved
        if op_name(calls.get(x)) in (ops.QUANTIZE, ops.REQUANTIZE)
        and calls.keys().isdisjoint(operands_of(calls[x]))
        and len(readers[x]) == 1
    }


class _Grouping:
    """The groups of a function, in an order in which they can run."""

    def __init__(self, function: relax.Function, on_cpu: bool) -> None:
        self.groups: list[_Group] = []
        self._on_cpu, self._readers = on_cpu, readers_of(function)
        self._home: dict[relax.Var, _Group] = {}
        self._phases = dict.fromkeys(function.params, _Phase.VALUES)
        self._given = set(dims.variables_of(*(n for x in function.params for n in shape_of(x))))
        self._repeatable: dict[relax.Var, relax.Call] = {}
        images = _quantized_images(function)
        for var, call in bindings_of(function):
            if not op_name(call):
                continue
            self._phases[var] = self._phase_of(call)
            if var in images or (op_name(call) in _WIDENING and self._is_cheap(var, call)):
                self._repeatable[var] = call
            else:
                with internal_errors("fusing", var.name):
                    self._place(var, call)
        for result in results_of(function):
            self._store(result)

    def _phase(self, tensor: relax.Expr) -> _Phase:
        return self._phases.get(tensor, _Phase.LOAD)

    def _phase_of(self, call: relax.Call) -> _Phase:
        phase = max(map(self._phase, operands_of(call)), default=_Phase.LOAD)
        if phase == _Phase.VALUES or not (variables := size_variables_of(call)):
            return phase
        return _Phase.SIZES if self._given.issuperset(variables) else _Phase.VALUES

    def _is_cheap(self, var: relax.Var, call: relax.Call) -> bool:
        plain = not any(parameter in self._repeatable for parameter in call.args)
        return (
            plain and self._phase(var) != _Phase.LOAD and dtype_of(call.args[0]) in QUANTIZED_TYPES
        )

    def _store(self, var: relax.Expr) -> None:
        """Puts an op that readers would recompute in a group, for one that needs it in memory."""
        if var in self._repeatable and var not in self._home:
            self._place(var, self._repeatable[var])

    def _place(self, var: relax.Var, call: relax.Call) -> None:
        if op_name(call) in (*_UNFUSED, *_TEMPLATED):
            for operand in operands_of(call):
                self._store(operand)
        repeated = {
            operand: self._repeatable[operand]
            for operand in operands_of(call)
            if operand in self._repeatable and op_name(call) not in (*_UNFUSED, *_TEMPLATED)
        }
        repeated |= self._half_weights(call)
        sources = [t for c in (call, *repeated.values()) for t in operands_of(c)]
        sources = [t for t in sources if t not in repeated]
        for source in sources:
            self._store(source)
        group = self._group_to_join(var, call, sources)
        if group is None and (group := self._resize_before(var, call, repeated)):
            group.shape = shape_of(var)
        if group is None:
            shape = shape_of(call.args[0] if reduces_rows(call) else var)
            group = _Group(shape, len(self.groups), open=op_name(call) not in _UNFUSED)
            self.groups.append(group)
        group.calls |= repeated | {var: call}
        group.reduces_rows |= reduces_rows(call)
        self._home[var] = group

    def _half_weights(self, call: relax.Call) -> dict[relax.Var, relax.Call]:
        """The op that widens a float layer's weights, if the layer's kernel is to do that."""
        if self._on_cpu or op_name(call) not in (ops.FLOAT_CONV2D, ops.FLOAT_MATMUL):
            return {}
        x, w = operands_of(call)
        if w not in self._home or not self._phase(w) == _Phase.LOAD < self._phase(x):
            return {}
        widening = self._home[w].calls[w]
        return {w: widening} if op_name(widening) == ops.WIDEN_HALF else {}

    def _group_to_join(
        self, var: relax.Var, call: relax.Call, sources: list[relax.Expr]
    ) -> _Group | None:
        alike = [t for t in sources if self._phase(t) == self._phase(var)]
        homes = [self._home[t] for t in alike if t in self._home]
        if not homes:
            return None
        latest = max(homes, key=lambda group: group.position)
        _, tables = split_operands(call)
        return latest if latest.admits(call) and latest.calls.keys().isdisjoint(tables) else None

    def _resize_before(
        self, var: relax.Var, call: relax.Call, repeated: dict[relax.Var, relax.Call]
    ) -> _Group | None:
        """The group of a resample whose results only this arg-max or arg-min needs."""
        if not self._on_cpu or op_name(call) not in resized_argmax.POSITIONS:
            return None
        x = call.args[0]
        group = self._home.get(repeated[x].args[0] if x in repeated else x)
        if group is None or self._phase(var) != max(map(self._phase, group.calls)):
            return None
        calls = group.calls | repeated
        resized = [each for each in calls if shape_of(each) == group.shape]
        private = all(self._readers[each] <= {*calls, var} for each in resized)
        outside = [t for c in repeated.values() for t in operands_of(c) if t not in calls]
        ready = all(self._phase(t) == _Phase.LOAD for t in outside)
        return group if private and ready and resized_argmax.can_follow(calls, call) else None

    def in_order(self) -> list[_Group]:
        """The groups by phase, since one may read any group of an earlier phase."""
        return sorted(self.groups, key=lambda group: max(map(self._phase, group.calls)))

    def stored_by(self, group: _Group, needed: set[relax.Expr]) -> list[relax.Var]:
        return [var for var in group.calls if var in needed and self._home.get(var) is group]


def _outline(group: _Group, results: list[relax.Var]) -> tuple[relax.Function, list[relax.Expr]]:
    """The group as a function, and its arguments.

    Each use of a constant is a parameter of its own, so layers of one shape give equal functions.
    """
    builder = GraphBuilder()
    inner: dict[relax.Expr, relax.Expr] = {}
    arguments = []

    def local(operand: relax.Expr) -> relax.Expr:
        if operand in inner:
            return inner[operand]
        arguments.append(operand)
        param = builder.input(f"p{len(arguments)}", shape_of(operand), dtype_of(operand))
        if isinstance(operand, relax.Var):
            inner[operand] = param
        return param

    for var, call in group.calls.items():
        builder.name = var.name
        inner[var] = builder.emit(with_operands(call, [local(t) for t in operands_of(call)]))
    attrs = ir.DictAttrs({"Primitive": True})
    return builder.function([inner[var] for var in results], attrs), arguments


@tvm.transform.module_pass(opt_level=0, name="FuseGroups")
def fuse_groups(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """Leaves only reshapes, control flow and calls of groups, each of which returns a tuple."""
    return _fused_module(module, on_cpu=False)


@tvm.transform.module_pass(opt_level=0, name="FuseGroups")
def fuse_cpu_groups(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """`fuse_groups`, with the groups that only a CPU has templates for."""
    return _fused_module(module, on_cpu=True)


def _fused_module(module: tvm.IRModule, on_cpu: bool) -> tvm.IRModule:
    groups: dict[ir.GlobalVar, relax.Function] = {}
    fused = {name: _fused(each, groups, on_cpu) for name, each in functions_of(module).items()}
    return tvm.IRModule({**groups, **fused})


def _fused(
    main: relax.Function, functions: dict[ir.GlobalVar, relax.Function], on_cpu: bool
) -> relax.Function:
    """Fuses `main` or a body, and adds its groups to `functions`."""
    grouping = _Grouping(main, on_cpu)
    needed = set(results_of(main))
    for group in grouping.groups:
        needed.update(group.operands())

    builder = GraphBuilder()
    builder.params = list(main.params)
    outer: dict[relax.Expr, relax.Expr] = {}
    for group in grouping.in_order():
        results = grouping.stored_by(group, needed)
        if not results:
            continue
        builder.name = results[0].name
        if not group.open:
            call = group.calls[results[0]]
            operands = [outer.get(t, t) for t in operands_of(call)]
            outer[results[0]] = builder.emit(with_operands(call, operands))
            continue
        with internal_errors("fusing", results[0].name):
            function, arguments = _outline(group, results)
        symbol = symbol_for(f"group_{len(functions)}", function)
        functions[symbol] = function
        call = builder.emit(relax.Call(symbol, [outer.get(t, t) for t in arguments]))
        for n, var in enumerate(results):
            builder.name = var.name
            outer[var] = builder.emit(relax.TupleGetItem(call, n))
    return builder.function([outer.get(t, t) for t in results_of(main)], main.attrs)
