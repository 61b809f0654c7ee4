"""Reads lowered modules into lists of kernel calls over blocks of memory."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from qcompile import graph
from qcompile.codegen.plan.calls import BlockCopy, Call, CallList, simultaneous
from qcompile.codegen.plan.carried import CarriedCell
from qcompile.codegen.plan.memory import Block, MemorySpace
from qcompile.codegen.plan.reading import FunctionReader
from qcompile.codegen.plan.views import bytes_of
from qcompile.graph import dims
from qcompile.graph.dims import SizeVariable
from qcompile.layers import Layer
from qcompile.lowering.layer_facts import SETTINGS, THREADS
from qcompile.runtime import Port
from qcompile.schedules.core.settings import ModelSettings

# A state that starts with one value everywhere stores this many bytes of it.
_PATTERN_BYTES = 256


@dataclass
class Variant(CallList):
    """What runs for one set of input shapes."""

    inputs: list[Port]
    threads: int  # the thread count that its schedules assume
    settings: ModelSettings
    outputs: list[Port] = field(default_factory=list)
    # Into outputs and states. The runtime makes them after the checks have passed.
    copies: list[BlockCopy] = field(default_factory=list)
    checks: list[tuple[Block, str]] = field(default_factory=list)
    shapes: list[graph.Shape] = field(default_factory=list)  # of the inputs, then of the outputs
    carried: list[CarriedCell] = field(default_factory=list)
    flags: dict[int, bool] = field(default_factory=dict)  # by input, the value that selects it

    @cached_property
    def counted(self) -> set[SizeVariable]:
        """The variables that are bound in mid-call."""
        return {count.variable for count in self.all_counts()}

    @cached_property
    def given(self) -> list[SizeVariable]:
        """The variables that the inputs' shapes give."""
        return dims.variables_of(*(x for shape in self.shapes[: len(self.inputs)] for x in shape))

    @cached_property
    def variables(self) -> list[SizeVariable]:
        carried = (cell.size.variable for cell in self.carried if not cell.is_given)
        return [*self.given, *carried, *(count.variable for count in self.all_counts())]


class TargetProgram:
    """The kernel calls of all variants for one target.

    Equal kernels, constants and load-time calls occur once.

    New constants are added to `constants`, which all targets of a library share.
    """

    def __init__(self, modules: Sequence[tvm.IRModule], constants: dict[bytes, Block]) -> None:
        self.functions: list[tirx.PrimFunc] = []
        self.layer_names: list[str] = []  # for each function, the first layer that calls it
        self.states: dict[Block, Block] = {}  # maps each state to the pattern that a reset repeats
        self._states: dict[tuple[graph.State, graph.Extent, str], Block] = {}
        self.cells: dict[tuple[Block, SizeVariable], int] = {}  # numbers the states' extents
        self._constants = constants
        self._kernels: dict[tvm_ffi.StructuralKey, int] = {}
        self._loaded: dict[tuple[int, tuple[Block, ...]], Call] = {}
        self.variants = [self._read(module) for module in modules]
        self.load_calls = list(self._loaded.values())

    def _read(self, module: tvm.IRModule) -> Variant:
        main, signature = module["main"], graph.signature_of(module)
        params, results = main.params[: len(signature.inputs)], graph.results_of(main)
        inputs = [Block(bytes_of(x.ty), MemorySpace.CALLER + i) for i, x in enumerate(params)]
        recalled = zip(signature.states, main.params[len(params) :], strict=True)
        states = [self._state(*pair) for pair in recalled]
        read = FunctionReader(self, module, "main", [*inputs, *states])
        variant = Variant(
            inputs=list(map(port_of, signature.inputs, params)),
            threads=int(main.attrs.get(THREADS, 1)),
            settings=ModelSettings.from_data(json.loads(main.attrs.get(SETTINGS, "{}"))),
            outputs=list(map(port_of, signature.outputs, results)),
            shapes=[graph.shape_of(x) for x in (*params, *results[: len(signature.outputs)])],
            **vars(read.work),
        )
        copies, outputs = [], read.results[: len(signature.outputs)]
        for space, (block, size) in enumerate(outputs, MemorySpace.CALLER + len(inputs)):
            if block.space == MemorySpace.ARENA and read.stays_within(block.bytes, size):
                block.space = space
            else:
                copies.append(BlockCopy(block, Block(size, space), size))
        flags = (block for block, _ in read.results[len(outputs) :])
        variant.checks = list(zip(flags, signature.checks, strict=False))
        following = zip(states, read.results[len(results) - len(states) :], strict=True)
        for state, (block, size) in following:
            state.size = max(state.size, dims.greatest(size))
            copies.append(BlockCopy(block, state, size))
        variant.copies = simultaneous(copies)
        named = {state.name: block for state, block in zip(signature.states, states, strict=True)}
        variant.carried = [
            CarriedCell(x, self._cell(named[x.state], x.variable), x.variable in variant.given)
            for x in signature.carried
        ]
        names = [port.name for port in signature.inputs]
        variant.flags = {names.index(name): value for name, value in signature.flags}
        return variant

    def _cell(self, state: Block, variable: SizeVariable) -> int:
        return self.cells.setdefault((state, variable), len(self.cells))

    def _state(self, state: graph.State, param: relax.Var) -> Block:
        """The block of a state. Variants share it if it has the same size in them."""
        size, dtype = bytes_of(param.ty), graph.dtype_of(param)
        block = self._states.setdefault((state, size, dtype), Block(size, MemorySpace.STATE))
        initial = np.array(state.initial, dtype)
        repeats = 1 if initial.ndim else _PATTERN_BYTES // initial.itemsize
        repeats *= not state.starts_empty
        self.states[block] = self.constant(initial.tobytes() * repeats)
        return block

    def resets(self) -> Iterator[BlockCopy]:
        """The copies that give the placed states their first values, by doubling what is filled."""
        for state, pattern in self.states.items():
            filled = min(pattern.size, state.size)
            yield BlockCopy(pattern, state, filled)
            while more := min(filled, state.size - filled):
                yield BlockCopy(state, Block(more, state.space, state.offset + filled), more)
                filled += more

    def at_load(self, call: Call) -> tuple[Block, ...]:
        return self._loaded.setdefault((call.kernel, call.inputs), call).outputs

    def constant(self, data: bytes) -> Block:
        return self._constants.setdefault(data, Block(len(data), MemorySpace.CONSTANTS))

    def kernel(self, function: tirx.PrimFunc, layer: Layer) -> int:
        key = tvm_ffi.StructuralKey(function.without_attr("global_symbol"))
        if key not in self._kernels:
            self._kernels[key] = len(self.functions)
            self.functions.append(function)
            self.layer_names.append(layer.tensor)
        return self._kernels[key]


def port_shape(shape: graph.Shape) -> tuple[int | range, ...]:
    return tuple(
        range(max(0, dims.least(x)), dims.greatest(x) + 1) if isinstance(x, graph.Dim) else x
        for x in shape
    )


def port_of(port: graph.GraphPort, tensor: relax.Expr) -> Port:
    shape = port_shape(graph.shape_of(tensor))
    dtype = np.dtype(port.dtype or graph.dtype_of(tensor))
    return Port(port.name, shape, dtype, port.scale, port.zero_point, port.alias)
