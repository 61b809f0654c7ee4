"""Scalar expressions as CUDA C++ that gives the bits that LLVM gives on a CPU.

TVM's own CUDA printer does not: bytes do not wrap around, and its maximum drops a NaN.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, sym, tirx

from qcompile.graph import Extent, dims
from qcompile.graph.dim_expressions import extent_from
from qcompile.schedules.cuda.threads import WARP

TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{
        f"{prefix}int{bits}": f"{sign} {name}"
        for prefix, sign in (("", "signed"), ("u", "unsigned"))
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
    },
    "int32": "int",
}

_ARITHMETIC = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "LShift": "<<", "RShift": ">>"},
    **{"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"},
}
_CONDITIONS = {"EQ": "==", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "And": "&&", "Or": "||"}
_TEMPLATES = {
    "Min": "smaller",
    "Max": "larger",
    "NE": "differs",
    "FloorDiv": "floor_div",
    "FloorMod": "floor_mod",
}
# By the name of TVM's op or of LLVM's intrinsic; all are exact or correctly rounded.
_MATH = {name: name for name in ("fabs", "floor", "ceil", "sqrt")} | {"llvm.round": "round"}


class Expressions:
    """Prints the expressions of one kernel, and names its variables."""

    def __init__(self) -> None:
        self.names: dict[ir.Var, str] = {}
        self.declarations: list[str] = []  # of the variables that `Let` expressions bind
        self.analyzer = sym.Analyzer()
        self._count = 0

    def name(self, var: ir.Var, stem: str) -> str:
        self._count += 1
        self.names[var] = f"{stem}{self._count}"
        return self.names[var]

    def name_size(self, var: ir.Var) -> str:
        size = extent_from(var)
        self._bound(var, dims.least(size), dims.greatest(size) + 1)
        return self.name(var, "size")

    def name_index(self, loop: tirx.For) -> str:
        if _is_plain(loop.min + loop.extent):
            start, end = map(self.analyzer.const_int_bound, (loop.min, loop.min + loop.extent))
            self._bound(loop.loop_var, start.min_value, end.max_value)
        return self.name(loop.loop_var, "i")

    def _bound(self, var: ir.Var, start: int, end: int) -> None:
        if 0 <= start < end < 2**31:
            span = ir.Range(*(tirx.const(each, str(var.ty)) for each in (start, end)))
            self.analyzer.bind(var, span, True)

    def element(self, buffer: ir.Var, indices: list[ir.Expr]) -> str:
        flat = tirx.const(0, "int32")
        for index, stride in zip(indices, _strides(buffer), strict=True):
            flat = flat + index.astype("int32") * stride
        flat = flat // _threads_sharing(buffer)
        if _is_plain(flat):
            flat = self.analyzer.simplify(flat)
        return f"{self.names[buffer]}[{self(flat)}]"

    def __call__(self, node: ir.Expr) -> str:
        kind, dtype = type(node).__name__, str(node.ty)
        if isinstance(node, ir.Var):
            return self.names[node]
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return _literal(node.value, dtype)
        if isinstance(node, ir.TensorLoad):
            return self.element(node.source, node.indices)
        if isinstance(node, ir.Call):
            return self._call(node, dtype)
        if kind == "Let":
            value, name = self(node.value), self.name(node.var, "t")
            self.declarations.append(f"{TYPES[str(node.var.ty)]} {name};")
            return f"({name} = {value}, {self(node.body)})"
        if kind == "Cast":
            return f"({TYPES[dtype]}){self(node.value)}"
        if kind == "Select":
            return self._choice(node.condition, node.true_value, node.false_value)
        if kind in ("Not", "BitwiseNot"):
            return _narrowed(f"({'!' if dtype == 'bool' else '~'}{self(node.a)})", dtype)
        a, b = self(node.a), self(node.b)
        if kind in _CONDITIONS:
            return f"({a} {_CONDITIONS[kind]} {b})"
        if (
            kind in ("FloorDiv", "FloorMod")
            and dtype == "int32"
            and self._non_negative(node.a, node.b)
        ):
            return f"(int)((unsigned){a} {_ARITHMETIC[kind.removeprefix('Floor')]} {b})"
        if kind in _TEMPLATES:
            return f"{_TEMPLATES[kind]}<{TYPES[str(node.a.ty)]}>({a}, {b})"
        if kind == "Mul" and dtype == "uint16":  # as `int`, the product could overflow
            a = f"(unsigned){a}"
        return _narrowed(f"({a} {_ARITHMETIC[kind]} {b})", dtype)

    def _non_negative(self, *values: ir.Expr) -> bool:
        return all(_is_plain(v) and self.analyzer.const_int_bound(v).min_value >= 0 for v in values)

    def _choice(self, *parts: ir.Expr) -> str:
        return "({} ? {} : {})".format(*map(self, parts))

    def _call(self, call: ir.Call, dtype: str) -> str:
        name, operands = call_name(call), list(call.args)
        if name == "if_then_else":
            return self._choice(*operands)
        if call.op.name.endswith("_extern"):
            return f"{name}({', '.join(map(self, operands[1:]))})"
        if name == "call_llvm_pure_intrin":
            name = _llvm_name(int(operands.pop(0)))
        if name == "large_uint_imm":
            return _literal(int(operands[0]) | int(operands[1]) << 32, dtype)
        first = self(operands[0])
        if name in _MATH:
            return f"{_MATH[name]}{'f' * (dtype == 'float32')}({first})"
        return {
            "reinterpret": f"reinterpret<{TYPES[dtype]}>({first})",
            "llvm.lrint": f"__float2int_rn({first})",
            "llvm.ctpop": f"__popc({first})",
            "llvm.arithmetic.fence": first,  # NVRTC is told to contract nothing
        }[name]


def call_name(node: ir.Expr) -> str:
    """The op or the external function that a node calls; empty if it is no call."""
    if not isinstance(node, ir.Call):
        return ""
    name = str(node.op.name).rpartition(".")[2]
    return str(node.args[0].value) if name.endswith("_extern") else name


def elements(buffer: ir.Var) -> Extent:
    """The number of elements to allocate, with any gaps that the schedule asked for."""
    pairs = zip(_allocated(buffer, buffer.shape), _strides(buffer), strict=True)
    spans = (extent_from(extent * stride) for extent, stride in pairs)
    return next(spans, 1) // _threads_sharing(buffer)


def _strides(buffer: ir.Var) -> list[Any]:
    shape = _allocated(buffer, buffer.shape)
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return _allocated(buffer, buffer.strides) or dense


def _allocated(buffer: ir.Var, extents: Iterable[ir.Expr]) -> list[Any]:
    """An array of a thread or of a block is laid out for the greatest sizes."""
    if buffer.scope() != "global":
        return [dims.greatest(extent_from(x)) for x in extents]
    return [int(x) if isinstance(x, tirx.IntImm) else x.astype("int32") for x in extents]


def _threads_sharing(buffer: ir.Var) -> int:
    """The number of threads that a buffer is spread over: a warp for wmma fragments, or 1."""
    return WARP if buffer.scope().startswith("wmma") else 1


def _llvm_name(number: int) -> str:
    return str(tvm_ffi.get_global_func("target.llvm_get_intrinsic_name")(number))


def _is_plain(index: ir.Expr) -> bool:
    """Whether it is arithmetic on variables alone, which TVM's analyzer is safe and quick on."""
    found: list[ir.Expr] = []
    notes = [(kind, found.append) for kind in (ir.TensorLoad, ir.Call, tirx.Let, tirx.Select)]
    tvm_ffi.structural_walk(index, notes)
    return not found


def _narrowed(text: str, dtype: str) -> str:
    """Casts a result back to `dtype` if C++ has promoted it to `int`."""
    return f"({TYPES[dtype]}){text}" if np.dtype(dtype).itemsize < 4 else text


def _literal(value: float, dtype: str) -> str:
    if not dtype.startswith("float"):
        if dtype == "int32" and value > -(2**31):
            return f"({value})" if value < 0 else str(value)
        return f"({TYPES[dtype]}){int(value) % 2**64:#x}ull"
    if math.isfinite(value):
        return f"({float(np.array(value, dtype)).hex()}{'f' * (dtype == 'float32')})"
    unsigned = dtype.replace("float", "uint")
    bits = _literal(int(np.array(value, dtype).view(unsigned)), unsigned)
    return f"reinterpret<{TYPES[dtype]}>({bits})"
