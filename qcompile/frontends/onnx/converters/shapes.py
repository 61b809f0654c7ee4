"""Ops that read a tensor's shape, or give its elements another one."""

import math
from collections.abc import Iterator

import numpy as np

from qcompile.errors import CompileError
from qcompile.frontends.onnx.node import Node, converts
from qcompile.frontends.tensor import Tensor


@converts("Identity")
def _identity(node: Node) -> Tensor:
    return node.input()


@converts("Dropout")
def _dropout(node: Node) -> Iterator[Tensor]:
    x = node.input()
    if any(node.static(2, "training_mode", [])):
        raise CompileError("training mode is not supported; export the model for inference")
    yield x
    yield x.constant(True, "bool").broadcast_to(x.shape)


@converts("Shape")
def _shape(node: Node) -> Tensor:
    x = node.input()
    return x.constant(x.shape[node.attribute("start", 0) : node.attribute("end", None)], "int64")


@converts("Size")
def _size(node: Node) -> Tensor:
    return node.input().constant(node.input().size, "int64")


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x, shape = node.input(), node.static(1, "shape")
    if not node.attribute("allowzero", 0):
        shape = [extent or x.shape[x.axis(axis)] for axis, extent in enumerate(shape)]
    return x.reshape(*shape)


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node.input(), node.attribute("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x = node.input()
    axes = {x.axis(axis) for axis in node.static(1, "axes", [])}
    axes = axes or {axis for axis, extent in enumerate(x.shape) if extent == 1}
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in axes))


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x = node.input()
    return x.reshape(*np.expand_dims(np.broadcast_to(0, x.shape), node.static(1, "axes")).shape)


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    x = node.input()
    return x.transpose(*node.attribute("perm", range(x.rank)[::-1]))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    x = node.input()
    return x.broadcast_to(np.broadcast_shapes(x.shape, node.static(1, "shape")))


@converts("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node.input(), node.static(1, "repeats")
    if len(repeats) != x.rank:
        raise CompileError(f"there are {len(repeats)} repeats for {x.rank} axes")
    spaced = x.reshape(*(n for extent in x.shape for n in (1, extent)))
    tiled = spaced.broadcast_to([n for pair in zip(repeats, x.shape) for n in pair])
    return tiled.reshape(*(count * extent for count, extent in zip(repeats, x.shape)))


def _blocks_come_first(node: Node) -> bool:
    """Whether a channel's number is (row, column, depth) rather than (depth, row, column)."""
    return node.choice("mode", "DCR", ("DCR", "CRD")) == "DCR"


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    x, block = node.input(), node.attribute("blocksize")
    n, _, h, w = x.shape
    if _blocks_come_first(node):
        y = x.reshape(n, block, block, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(n, -1, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, -1, h * block, w * block)


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    x, block = node.input(), node.attribute("blocksize")
    n, c, h, w = x.shape
    order = (0, 3, 5, 1, 2, 4) if _blocks_come_first(node) else (0, 1, 3, 5, 2, 4)
    y = x.reshape(n, c, h // block, block, w // block, block).transpose(*order)
    return y.reshape(n, -1, h // block, w // block)
