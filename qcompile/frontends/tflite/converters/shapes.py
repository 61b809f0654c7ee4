"""Ops that rearrange, join, split and pad. On quantized tensors they move the codes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from qcompile.errors import CompileError
from qcompile.frontends.layers import movement
from qcompile.frontends.tensor import Tensor, concat
from qcompile.frontends.tflite.converters.images import extent_of
from qcompile.frontends.tflite.node import Node, converts
from qcompile.ops.window import Pair


@converts("SHAPE")
def _shape(node: Node) -> Tensor:
    return node.input().constant(node.input().shape, node.output.dtype)


@converts("RANK")
def _rank(node: Node) -> Tensor:
    return node.input().constant(node.input().rank, "int32")


@converts("BROADCAST_ARGS")
def _broadcast_shapes(node: Node) -> Tensor:
    return node.input().constant(np.broadcast_shapes(*(node.static(i, "shape") for i in (0, 1))))


@converts("RANGE")
def _range(node: Node) -> Tensor:
    (start,), (limit,), (step,) = (node.static(index, "bounds") for index in range(3))
    return node.input().constant(np.arange(start, limit, step))


@converts("FILL")
def _fill(node: Node) -> Tensor:
    return node.input(1).reshape().broadcast_to(node.static(0, "shape"))


@converts("ZEROS_LIKE")
def _zeros_like(node: Node) -> Tensor:
    return node.input().constant(0).broadcast_to(node.input().shape)


@converts("RESHAPE")
def _reshape(node: Node) -> Tensor:
    given = node.optional(1)
    if given is not None and given.rank == 1 and given.dtype == "int32":
        return node.input().reshape(*node.static(1, "shape"))
    shape = node.option("new_shape", ())
    return node.input().reshape(*(() if shape == (0,) else shape))  # old files write a scalar so


@converts("SQUEEZE")
def _squeeze(node: Node) -> Tensor:
    x = node.input()
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return without_axes(x, node.option("squeeze_dims", ()) or ones)


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = set(map(x.axis, axes))
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in dropped))


def _with_axis(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


@converts("EXPAND_DIMS")
def _expand_dims(node: Node) -> Tensor:
    (axis,) = node.static(1, "axis")
    return _with_axis(node.input(), axis)


@converts("TRANSPOSE")
def _transpose(node: Node) -> Tensor:
    return node.input().transpose(*node.static(1, "order"))


@converts("BROADCAST_TO")
def _broadcast_to(node: Node) -> Tensor:
    return node.input().broadcast_to(node.static(1, "shape"))


@converts("TILE")
def _tile(node: Node) -> Tensor:
    x = node.input()
    pairs = list(zip(node.static(1, "multiples"), x.shape, strict=True))
    spaced = x.reshape(*(size for _, extent in pairs for size in (1, extent)))
    return spaced.broadcast_to([size for pair in pairs for size in pair]).reshape(
        *(count * extent for count, extent in pairs)
    )


def needs_rescaling(node: Node, index: int) -> bool:
    """Whether a part of a concatenation is quantized otherwise than the whole."""
    quantized = node.output.quantized and node.declared(index).quantized
    return quantized and node.encoding(index) != node.output_encoding


@converts("CONCATENATION")
def _concatenation(node: Node) -> Tensor:
    parts = [
        node.stored(node.real(index)) if needs_rescaling(node, index) else part
        for index, part in enumerate(node.all_inputs())
    ]
    return node.activated(concat(parts, node.option("axis")))


@converts("PACK")
def _pack(node: Node) -> Tensor:
    axis = node.option("axis")
    return concat([_with_axis(part, axis) for part in node.all_inputs()], axis)


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> Iterator[Tensor]:
    if sum(sizes) != x.shape[x.axis(axis)] or min(sizes) < 0:
        raise CompileError(f"axis {axis} of {list(x.shape)} cannot be split into {list(sizes)}")
    for size, end in zip(sizes, accumulate(sizes)):
        yield x.slice({axis: slice(end - size, end)})


@converts("UNPACK")
def _unpack(node: Node) -> Iterator[Tensor]:
    axis, count = node.option("axis"), len(node.operator.outputs)
    return (without_axes(piece, [axis]) for piece in _pieces(node.input(), axis, [1] * count))


@converts("SPLIT")
def _split(node: Node) -> Iterator[Tensor]:
    (axis,), x, count = node.static(0, "axis"), node.input(1), len(node.operator.outputs)
    return _pieces(x, axis, [x.shape[x.axis(axis)] // count] * count)


@converts("SPLIT_V")
def _split_unevenly(node: Node) -> Iterator[Tensor]:
    x, sizes, (axis,) = node.input(), node.static(1, "sizes"), node.static(2, "axis")
    rest = x.shape[x.axis(axis)] - sum(size for size in sizes if size != -1)
    return _pieces(x, axis, [rest if size == -1 else size for size in sizes])


def _margins(node: Node, index: int, axes: int) -> list[Pair]:
    widths = node.static(index, "padding")
    if len(widths) != 2 * axes or min(widths, default=0) < 0:
        raise CompileError(f"the padding {widths} must be {axes} pairs, none of them negative")
    return list(zip(widths[::2], widths[1::2]))


def _zero(node: Node) -> Tensor:
    return node.input().constant(node.output_encoding.zero if node.output.quantized else 0)


@converts("PAD", "PADV2")
def _pad(node: Node) -> Tensor:
    x = node.input()
    return movement.pad(x, _margins(node, 1, x.rank), node.optional(2) or _zero(node))


@converts("MIRROR_PAD")
def _mirror_pad(node: Node) -> Tensor:
    x, symmetric = node.input(), node.option("mode") == "SYMMETRIC"
    widths = _margins(node, 1, x.rank)
    return movement.pad_from_within(x, widths, "symmetric" if symmetric else "reflect")


@converts("DEPTH_TO_SPACE")
def _depth_to_space(node: Node) -> Tensor:
    x, block = node.input(), node.option("block_size")
    (height, width), batch = extent_of(x), x.shape[0]
    blocks = x.reshape(batch, height, width, block, -1).transpose(0, 1, 3, 2, 4)
    return blocks.reshape(batch, height * block, width * block, -1)


@converts("SPACE_TO_DEPTH")
def _space_to_depth(node: Node) -> Tensor:
    x, block = node.input(), node.option("block_size")
    rows, columns = (extent // block for extent in extent_of(x))
    blocks = x.reshape(x.shape[0], rows, block, columns, block * x.shape[3])
    return blocks.transpose(0, 1, 3, 2, 4).reshape(x.shape[0], rows, columns, -1)


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node) -> Tensor:
    x, blocks = node.input(), node.static(1, "block shape")
    count = len(blocks)
    x = movement.pad(x, [(0, 0), *_margins(node, 2, count), (0, 0)], _zero(node))
    sizes = [extent // block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    split = x.reshape(x.shape[0], *(n for pair in zip(sizes, blocks) for n in pair), x.shape[-1])
    moved = split.transpose(*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return moved.reshape(-1, *sizes, x.shape[-1])


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node) -> Tensor:
    x, blocks = node.input(), node.static(1, "block shape")
    count = len(blocks)
    sizes = [extent * block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    order = (axis for n in range(count) for axis in (count + 1 + n, n))
    moved = x.reshape(*blocks, -1, *x.shape[1:]).transpose(count, *order, -1)
    crops = zip(_margins(node, 2, count), sizes)
    kept = {1 + n: slice(first, size - last) for n, ((first, last), size) in enumerate(crops)}
    return moved.reshape(-1, *sizes, x.shape[-1]).slice(kept)
