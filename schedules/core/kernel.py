"""From tensor expressions to calls of scheduled kernels."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx

from qcompile.errors import located
from qcompile.graph import (
    GraphBuilder,
    Shape,
    dtype_of,
    limits,
    shape_argument,
    shape_of,
    tensor_type,
)
from qcompile.ops.registry import extents, placeholder
from qcompile.schedules.core.knobs import K, Space, Value
from qcompile.schedules.core.layouts import SharedLayouts, WeightLayout
from qcompile.schedules.tir.sizes import with_size_parameters
from qcompile.targets import Target


@dataclass(frozen=True)
class Declined:
    """A template's answer for a group that it leaves to the next one.

    `compile --dump` shows the reason. It is empty where the op is not of the template's kind.
    """

    reason: str = ""


@dataclass(frozen=True)
class Lowered:
    """A group's results in the lowered graph, and how they are computed."""

    results: Sequence[relax.Expr]
    method: str
    tuned: bool | None = None  # whether its tuning record applied; None if it has none
    declined: tuple[str, ...] = ()  # "template: reason" for each one that passed the group on
    layout: WeightLayout | None = None  # of its packed weights, if other variants can share them


@dataclass
class Program:
    """The lowered graph under construction. Equal kernels are scheduled and stored once."""

    target: Target
    threads: int
    builder: GraphBuilder = field(default_factory=GraphBuilder)
    knobs: Mapping[str, Value] | None = None  # set when a record or a trial dictates the knobs
    layouts: SharedLayouts | None = None  # set when the library has several variants
    layout: WeightLayout | None = None  # set when another variant has packed the group's weights
    in_call: bool = False  # set for a group that runs in each call, and not at load
    functions: dict[ir.GlobalVar, tirx.PrimFunc] = field(default_factory=dict)
    _known: dict[Hashable, list[tuple[tirx.PrimFunc, ir.GlobalVar]]] = field(default_factory=dict)

    def choose(self, space: Space[K]) -> K:
        """The knobs that a template is to use; see `knobs.py`."""
        return space.default if self.knobs is None else space.member(self.knobs)

    def view(self, tensor: relax.Expr, shape: Shape) -> relax.Expr:
        if shape_of(tensor) == shape:
            return tensor
        return self.builder.emit(relax.op.reshape(tensor, shape_argument(shape)))

    def function(
        self,
        name: str,
        plain: tirx.PrimFunc,
        schedule: Callable[[s_tir.Schedule], None],
        knobs: Hashable,
    ) -> ir.GlobalVar:
        plain = with_size_parameters(plain)
        similar = self._known.setdefault((name, knobs, tvm_ffi.structural_hash(plain)), [])
        for other, symbol in similar:
            if tvm_ffi.structural_equal(plain, other):
                return symbol
        sch = s_tir.Schedule(plain, enable_check=False)
        schedule(sch)
        symbol = ir.GlobalVar(f"{name}_{len(self.functions)}")
        self.functions[symbol] = sch.mod["main"].with_attr("global_symbol", symbol.name_hint)
        relax.expr._update_type(symbol, plain.ty)
        similar.append((plain, symbol))
        return symbol


class Kernel:
    """One kernel being declared. Whatever it reads becomes an argument."""

    def __init__(
        self, program: Program, name: str, arguments: Mapping[relax.Var, relax.Expr]
    ) -> None:
        self.program = program
        self.name = name
        self._arguments = arguments
        self._inputs: dict[tuple[relax.Expr, Shape], te.Tensor] = {}

    @property
    def inputs(self) -> list[te.Tensor]:
        return list(self._inputs.values())

    def read(self, tensor: relax.Expr, shape: Shape | None = None) -> te.Tensor:
        """A placeholder for a group's parameter or an earlier kernel's result, seen as `shape`."""
        key = tensor, shape_of(tensor) if shape is None else shape
        if key not in self._inputs:
            self._inputs[key] = placeholder(key[1], dtype_of(tensor), f"in{len(self._inputs)}")
        return self._inputs[key]

    def call(
        self,
        outputs: Sequence[te.Tensor],
        schedule: Callable[[s_tir.Schedule], None],
        knobs: Hashable = None,
    ) -> list[relax.Expr]:
        """Adds the call to the program. `schedule` depends only on the expression and `knobs`."""
        program = self.program
        tensors = [*self.inputs, *outputs]
        with located(f"a buffer for {program.builder.name!r}"):
            for tensor in _with_sources(tensors):
                limits.check_shape(extents(tensor))
        plain = te.create_prim_func(tensors)
        symbol = program.function(self.name, plain, schedule, knobs)
        arguments = [
            program.view(self._arguments.get(tensor, tensor), shape)
            for tensor, shape in self._inputs
        ]
        types = [tensor_type(extents(out), str(out.dtype)) for out in outputs]
        call = program.builder.emit(relax.call_tir(symbol, relax.Tuple(arguments), types))
        if len(outputs) == 1:
            return [call]
        return [program.builder.emit(relax.TupleGetItem(call, n)) for n in range(len(outputs))]


def _with_sources(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The tensors, and all that they are computed from.

    Any of those may become a scratch buffer, such as a padded copy of an image.
    """
    found, pending = {}, list(tensors)
    while pending:
        if (tensor := pending.pop()).op not in found:
            found[tensor.op] = tensor
            pending.extend(tensor.op.input_tensors)
    return list(found.values())
