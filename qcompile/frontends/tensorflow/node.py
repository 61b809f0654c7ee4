"""A node as its converter sees it, and the tables of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from qcompile.errors import CompileError
from qcompile.frontends.attributes import Attributed
from qcompile.frontends.options import ModelOptions
from qcompile.frontends.tensor import Tensor
from qcompile.graph import GraphBuilder


@dataclass(frozen=True)
class Node(Attributed):
    op: str
    attributes: Mapping[str, Any]
    builder: GraphBuilder
    options: ModelOptions


def static(tensor: Tensor, role: str) -> Any:
    """The elements, as a flat list, of an input that must be known now."""
    if tensor.value is None:
        raise CompileError(f"its input {role} depends on run-time values, but must be constant")
    return np.ravel(tensor.value).tolist()


# A converter takes the node and each of its inputs, and gives its output or its outputs in order.
# An output is None on the branch that a conditional does not take.
Converter = Callable[..., Tensor | Sequence[Tensor | None]]
_C = TypeVar("_C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
DEQUANTIZING_CONVERTERS: dict[str, Converter] = {}  # these come first under --dequantize


def converts(*ops: str, table: dict[str, Converter] = CONVERTERS) -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        table.update(dict.fromkeys(ops, converter))
        return converter

    return register


def dequantizes(*ops: str) -> Callable[[_C], _C]:
    return converts(*ops, table=DEQUANTIZING_CONVERTERS)
