"""Reads a lowered function, with the bodies of its branches and loops, into a list of calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import tvm
from tvm import relax, tirx

from qcompile import graph
from qcompile.codegen.plan.calls import BlockCopy, Call, CallList, NestedRoutine, simultaneous
from qcompile.codegen.plan.memory import Block, MemorySpace
from qcompile.codegen.plan.views import Origin, TensorViews, bytes_of, tensor_types
from qcompile.graph import Extent, dims
from qcompile.graph.bodies import IF, RESULT, SCAN, WHILE, bodies_of
from qcompile.graph.signature import SizeCondition
from qcompile.graph.tensors import shape_in
from qcompile.layers import Layer
from qcompile.lowering.layer_facts import layers_of
from qcompile.schedules.cpu.attention.append import IN_PLACE
from qcompile.schedules.cpu.views import CONCAT, SLICE
from qcompile.schedules.tir.sizes import sizes_of


class SharedParts(Protocol):
    """What the functions of a library have in common. Equal parts occur once."""

    def constant(self, data: bytes) -> Block: ...

    def kernel(self, function: tirx.PrimFunc, layer: Layer) -> int: ...

    def at_load(self, call: Call) -> tuple[Block, ...]: ...


class FunctionReader:
    """Reads one function on construction: its `work`, and the block and bytes of each result.

    A result is computed straight into its entry of `destinations`, if it can be.
    """

    def __init__(
        self,
        shared: SharedParts,
        module: tvm.IRModule,
        name: str,
        arguments: Sequence[Block],
        destinations: Mapping[int, Block] | None = None,
    ) -> None:
        self._shared, self._module = shared, module
        function, signature = module[name], graph.signature_of(module, name)
        self.work = CallList(conditions=[*signature.conditions, *nonnegative_extents(function)])
        self._values = {x: [block] for x, block in zip(function.params, arguments, strict=True)}
        self._bindings = dict(graph.bindings_of(function))
        results = graph.results_of(function)
        self._has_counts = bool(signature.counts)
        self._destinations = {
            self._origin(results[n]): (block, bytes_of(results[n].ty))
            for n, block in (destinations or {}).items()
        }
        # For each branch or loop, the bytes of those results that are read.
        self._read: dict[relax.Var, dict[int, Extent]] = defaultdict(dict)
        for var, value in self._bindings.items():
            if graph.op_name(value) == RESULT:
                self._read[value.args[0]][int(value.attrs["index"])] = bytes_of(var.ty)
        end = len(results) - len(signature.states)
        counts = slice(end - len(signature.counts), end)
        self._views = TensorViews(module, function, self._origin, results[counts])
        layers = _with_reasons(layers_of(function), self._views.reasons)
        for var, value in self._bindings.items():
            if var in self._views.elided or graph.op_name(value) in (CONCAT, SLICE):
                self._values[var] = [self._home_block((var, 0))]
            elif graph.op_name(value) == "relax.call_tir":
                self._values[var] = self._call(var, value, layers.get(var) or Layer(var.name))
            elif graph.op_name(value) == IF:
                self._values[var] = self._branch(var, value)
            elif graph.op_name(value) in (SCAN, WHILE):
                self._values[var] = self._loop(var, value)
            else:
                self._values[var] = self._blocks_of(value)
        self.results = [(self._blocks_of(y)[0], bytes_of(y.ty)) for y in results]
        counted = zip(signature.counts, self.results[counts], strict=True)
        self.work.counts = {count: block for count, (block, _) in counted}

    def stays_within(self, written: Extent, result: Extent) -> bool:
        """Whether a tensor of `written` bytes may be computed in the place of a reshape of it.

        A condition makes the two sizes equal, but one on a count is checked only in mid-call. By
        then a branch or a loop has written the tensor.
        """
        return written == result or not self._has_counts

    def _blocks_of(self, expr: relax.Expr) -> list[Block]:
        if isinstance(expr, relax.Tuple):
            return [block for part in expr.fields for block in self._blocks_of(part)]
        if isinstance(expr, relax.TupleGetItem):
            return [self._blocks_of(expr.tuple_value)[expr.index]]
        if graph.op_name(expr) == RESULT:
            return [self._blocks_of(expr.args[0])[int(expr.attrs["index"])]]
        if graph.op_name(expr) == "relax.reshape":
            return self._blocks_of(expr.args[0])
        if (array := graph.value_of(expr)) is not None:
            return [self._shared.constant(array.tobytes())]
        if isinstance(expr, relax.Call):
            raise ValueError(f"{expr.op} was not lowered to a kernel")
        return self._values[expr]

    def _origin(self, tensor: relax.Expr) -> Origin:
        """The binding that writes a tensor's block, and which of its results that is."""
        value = self._bindings.get(tensor, tensor)
        if isinstance(value, relax.TupleGetItem):
            return value.tuple_value, value.index
        if graph.op_name(value) == RESULT:
            return value.args[0], int(value.attrs["index"])
        return (
            self._origin(value.args[0]) if graph.op_name(value) == "relax.reshape" else (tensor, 0)
        )

    def _block_for(self, var: relax.Var, index: int, size: Extent) -> Block:
        block, result = self._destinations.get((var, index), (None, 0))
        return block if block and self.stays_within(size, result) else Block(size)

    def _home_block(self, origin: Origin) -> Block:
        """The block of a concat, or the one that a tensor is a view of."""
        var, index = self._views.home_of(origin) or origin
        if var not in self._values:  # a concat, whose block its first part needs
            self._values[var] = [self._block_for(var, 0, bytes_of(var.ty))]
        return self._values[var][index]

    def _call(self, var: relax.Var, value: relax.Call, layer: Layer) -> list[Block]:
        (function, views), inputs = self._views.applied(var), tuple(self._blocks_of(value.args[1]))
        sizes = [bytes_of(ty) for ty in tensor_types(var)]
        if not any(sizes):
            return [self._shared.constant(b"") for _ in sizes]
        kernel = self._shared.kernel(function, layer)
        call = Call(layer, kernel, inputs, (), sizes_of(function), views)
        constant = MemorySpace.CONSTANTS, MemorySpace.PACKED
        if not call.sizes and not views and all(block.space in constant for block in inputs):
            packed = tuple(Block(size, MemorySpace.PACKED) for size in sizes)
            return list(self._shared.at_load(replace(call, outputs=packed)))
        outputs = [
            self._home_block((var, n))
            if len(inputs) + n in views
            else self._block_for(var, n, size)
            for n, size in enumerate(sizes)
        ]
        if IN_PLACE in function.attrs:  # the block is its output; as an input it would deadlock
            call, outputs = replace(call, inputs=(Block(0), *inputs[1:])), [inputs[0]]
        self.work.calls.append(replace(call, outputs=tuple(outputs)))
        return outputs

    def _branch(self, var: relax.Var, call: relax.Call) -> list[Block]:
        inputs = flag, *operands = tuple(self._blocks_of(relax.Tuple(call.args)))
        outputs = {n: self._block_for(var, n, size) for n, size in self._read[var].items()}
        bodies = [self._body(name, operands, outputs) for name in bodies_of(call)]
        copies = [
            simultaneous(
                [BlockCopy(body.results[n][0], y, body.results[n][1]) for n, y in outputs.items()]
            )
            for body in bodies
        ]
        # Both wait for the same blocks and sizes, so that they stay together and in order.
        sizes = sum(map(_outer_sizes, bodies, copies), ())
        written = tuple(outputs.values())
        self.work.calls += (
            NestedRoutine(
                var.name, body.work, inputs, written, sizes, test=(flag, holds), following=own
            )
            for holds, body, own in zip((False, True), bodies, copies, strict=True)
        )
        return [outputs.get(n) or Block(0) for n in range(max(outputs) + 1)]

    def _loop(self, var: relax.Var, call: relax.Call) -> list[Block]:
        given, inputs = graph.attributes_of(call), self._blocks_of(relax.Tuple(call.args))
        carried, fed = given["carried"], given["carried"] + given.get("sequences", 0)
        sizes = [bytes_of(x.ty) for x in self._module[given["body"]].params[:fed]]
        current = [self._block_for(var, n, size) for n, size in enumerate(sizes[:carried])]
        arguments = [*current, *map(Block, sizes[carried:]), *inputs[fed:]]
        body = self._body(given["body"], arguments)
        stacks = {n: self._block_for(var, n, y) for n, y in self._read[var].items() if n >= carried}
        before = list(map(BlockCopy, inputs, arguments, sizes))
        after = [BlockCopy(body.results[n][0], y, body.results[n][1]) for n, y in stacks.items()]
        following = [BlockCopy(body.results[n][0], x, sizes[n]) for n, x in enumerate(current)]
        self.work.calls.append(
            NestedRoutine(
                var.name,
                body.work,
                tuple(inputs),
                (*current, *stacks.values()),
                (given["length"], *_outer_sizes(body, [*before, *after])),
                given["length"],
                bool(given.get("reverse")),
                test=(current[0], True) if graph.op_name(call) == WHILE else None,
                first=before[:carried],
                entries=before[carried:],
                stacks=after,
                following=simultaneous(following),
            )
        )
        return [*current, *(stacks.get(n) or Block(0) for n in range(carried, len(body.results)))]

    def _body(
        self, name: str, arguments: Sequence[Block], destinations: Mapping[int, Block] | None = None
    ) -> "FunctionReader":
        return FunctionReader(self._shared, self._module, name, arguments, destinations)


def _with_reasons(
    layers: Mapping[relax.Var, Layer], reasons: Mapping[relax.Var, str]
) -> dict[relax.Var, Layer]:
    """The layer of each binding, with the reasons why any of its copies remain."""
    noted = {id(layer): layer for layer in layers.values()}
    for var in (var for var in reasons if var in layers):
        layer = noted[id(layers[var])]
        declined = dict.fromkeys([*layer.declined, f"views: {reasons[var]}"])
        noted[id(layers[var])] = replace(layer, declined=tuple(declined))
    return {var: noted[id(layer)] for var, layer in layers.items()}


def _outer_sizes(body: FunctionReader, copies: Sequence[BlockCopy]) -> tuple[Extent, ...]:
    """The variables that a body and its copies need, and that it does not count itself."""
    work = body.work
    extents = [size for call in work.calls for size in call.sizes] + [x.bytes for x in copies]
    extents += [side for each in work.conditions for side in (each.left, each.right)]
    own = {count.variable for count in work.counts}
    return tuple(dims.of_factor(each) for each in dims.variables_of(*extents) if each not in own)


def nonnegative_extents(function: relax.Function) -> list[SizeCondition]:
    """The conditions that keep a tensor's extent from being negative, where ranges do not."""
    names: dict[Extent, str] = {}
    for var, _ in graph.bindings_of(function):
        for ty in tensor_types(var):
            for extent in shape_in(ty):
                names.setdefault(extent, var.name)
    return [
        SizeCondition(0, extent, f"{name!r} would have a negative extent", at_most=True)
        for extent, name in names.items()
        if dims.least(extent) < 0
    ]
