"""Reads lowered modules into lists of kernel calls over blocks of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from qcompile import graph
from qcompile.codegen.memory import Block, Space
from qcompile.runtime import Port


@dataclass(frozen=True)
class Call:
    kernel: int
    blocks: tuple[Block, ...]  # inputs, then outputs


@dataclass
class Variant:
    """What runs for one set of input shapes."""

    inputs: list[Port]
    outputs: list[Port] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    copies: list[tuple[Block, Block]] = field(default_factory=list)  # to outputs no kernel writes
    checks: list[tuple[Block, str]] = field(default_factory=list)


class Program:
    """All variants of a library. Equal kernels, constants and load-time calls occur once."""

    def __init__(self, modules: Sequence[tvm.IRModule]) -> None:
        self.functions: list[tirx.PrimFunc] = []
        self.constants: dict[bytes, Block] = {}
        self.load_calls: list[Call] = []
        self._kernels: dict[tvm_ffi.StructuralKey, int] = {}
        self._loaded: dict[Call, list[Block]] = {}
        self.variants = [self._read(module) for module in modules]

    def _read(self, module: tvm.IRModule) -> Variant:
        main, signature = module["main"], graph.signature_of(module)
        variant = Variant([_port(*pair) for pair in zip(signature.inputs, main.params)])
        values = {
            param: [Block(_bytes_of(param.ty), Space.CALLER + i)]
            for i, param in enumerate(main.params)
        }

        def blocks_of(expr: relax.Expr) -> list[Block]:
            if isinstance(expr, relax.Tuple):
                return [block for part in expr.fields for block in blocks_of(part)]
            if isinstance(expr, relax.TupleGetItem):
                return [blocks_of(expr.tuple_value)[expr.index]]
            if graph.op_name(expr) == "relax.reshape":
                return blocks_of(expr.args[0])
            if graph.op_name(expr) == "relax.call_tir":
                function, inputs = module[expr.args[0]], blocks_of(expr.args[1])
                return self._call(variant, function, inputs, expr.ty)
            if (array := graph.value_of(expr)) is not None:
                data = array.tobytes()
                return [self.constants.setdefault(data, Block(len(data), Space.CONSTANTS))]
            if isinstance(expr, relax.Call):
                raise ValueError(f"{expr.op} was not lowered to a kernel")
            return values[expr]

        for var, value in graph.bindings_of(main):
            values[var] = blocks_of(value)

        results = graph.results_of(main)
        for port, result in zip(signature.outputs, results):
            (block,) = blocks_of(result)
            space = Space.CALLER + len(variant.inputs) + len(variant.outputs)
            variant.outputs.append(_port(port, result))
            if block.space == Space.ARENA:
                block.space = space
            elif block.size:
                variant.copies.append((block, Block(block.size, space)))
        conditions = results[len(signature.outputs) :]
        variant.checks = [(blocks_of(c)[0], text) for c, text in zip(conditions, signature.checks)]
        return variant

    def _call(
        self, variant: Variant, function: tirx.PrimFunc, inputs: list[Block], result: relax.Type
    ) -> list[Block]:
        types = [result] if isinstance(result, relax.TensorType) else result.fields
        outputs = [Block(_bytes_of(ty)) for ty in types]
        if not any(block.size for block in outputs):
            return outputs
        kernel = self._kernel(function)
        if any(block.space not in (Space.CONSTANTS, Space.PACKED) for block in inputs):
            variant.calls.append(Call(kernel, (*inputs, *outputs)))
            return outputs
        key = Call(kernel, tuple(inputs))
        if key not in self._loaded:
            for block in outputs:
                block.space = Space.PACKED
            self._loaded[key] = outputs
            self.load_calls.append(Call(kernel, (*inputs, *outputs)))
        return self._loaded[key]

    def _kernel(self, function: tirx.PrimFunc) -> int:
        key = tvm_ffi.StructuralKey(function.without_attr("global_symbol"))
        if key not in self._kernels:
            self._kernels[key] = len(self.functions)
            self.functions.append(function)
        return self._kernels[key]


def _port(port: graph.Port, tensor: relax.Expr) -> Port:
    shape, dtype = graph.shape_of(tensor), np.dtype(graph.dtype_of(tensor))
    return Port(port.name, shape, dtype, port.scale, port.zero_point)


def _bytes_of(ty: relax.TensorType) -> int:
    return math.prod(int(extent) for extent in ty.shape) * np.dtype(str(ty.dtype)).itemsize
