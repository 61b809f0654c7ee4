"""Constants, conditionals on constants, and ops that measure or move tensors."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qcompile.errors import CompileError
from qcompile.frontends.layers import movement
from qcompile.frontends.tensor import Tensor, concat
from qcompile.frontends.tensorflow.node import Node, converts, static
from qcompile.frontends.tensorflow.source import array_of


@converts("Const")
def _constant(node: Node) -> Tensor:
    return Tensor(node.builder, array_of(node.attribute("value")))


@converts("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient")
@converts("CheckNumerics", "EnsureShape", "PlaceholderWithDefault")
def _identity(_: Node, first: Tensor, *others: Tensor) -> list[Tensor]:
    return [first, *others]


@converts("Switch")
def _switch(_: Node, x: Tensor, condition: Tensor) -> list[Tensor | None]:
    return [None, x] if all(static(condition, "pred")) else [x, None]


@converts("Merge")
def _merge(_: Node, taken: Tensor) -> Tensor:
    return taken


@converts("Shape", "Size", "Rank")
def _measure(node: Node, x: Tensor) -> Tensor:
    return x.constant(getattr(x, node.op.lower()), node.attribute("out_type", "int32"))


@converts("Fill")
def _fill(_: Node, dims: Tensor, value: Tensor) -> Tensor:
    return value.broadcast_to(static(dims, "dims"))


@converts("BroadcastTo")
def _broadcast(_: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(static(shape, "shape"))


@converts("ZerosLike", "OnesLike")
def _filled_like(node: Node, x: Tensor) -> Tensor:
    return x.constant(node.op == "OnesLike").broadcast_to(x.shape)


@converts("Range")
def _range(_: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = static(start, "start") + static(limit, "limit") + static(delta, "delta")
    return start.constant(np.arange(*bounds))


@converts("Reshape")
def _reshape(_: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape(*static(shape, "shape"))


@converts("Squeeze")
def _squeeze(node: Node, x: Tensor) -> Tensor:
    axes = [*map(x.axis, node.attribute("squeeze_dims", []))]
    return x.reshape(*(n for a, n in enumerate(x.shape) if (a not in axes if axes else n != 1)))


@converts("ExpandDims")
def _expand_dims(_: Node, x: Tensor, dim: Tensor) -> Tensor:
    return _with_axis(x, *static(dim, "dim"))


def _with_axis(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


@converts("Transpose")
def _transpose(_: Node, x: Tensor, perm: Tensor) -> Tensor:
    return x.transpose(*static(perm, "perm"))


@converts("ConcatV2", "Concat")
def _concat(node: Node, first: Tensor, second: Tensor, *others: Tensor) -> Tensor:
    parts = [first, second, *others]
    axis = parts.pop(-1 if node.op == "ConcatV2" else 0)
    return concat(parts, *static(axis, "axis"))


@converts("Pack")
def _pack(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    axis = node.attribute("axis", 0)
    return concat([_with_axis(x, axis) for x in (first, *others)], axis)


@converts("Unpack")
def _unpack(node: Node, x: Tensor) -> list[Tensor]:
    axis = x.axis(node.attribute("axis", 0))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [part.reshape(*shape) for part in _parts(x, axis, [1] * x.shape[axis])]


@converts("Split")
def _split(node: Node, dim: Tensor, x: Tensor) -> list[Tensor]:
    axis, count = x.axis(*static(dim, "split_dim")), node.attribute("num_split")
    return _parts(x, axis, [x.shape[axis] // count] * count)


@converts("SplitV")
def _split_unevenly(_: Node, x: Tensor, splits: Tensor, dim: Tensor) -> list[Tensor]:
    axis, sizes = x.axis(*static(dim, "split_dim")), static(splits, "size_splits")
    return _parts(x, axis, [x.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes])


def _parts(x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    if sum(sizes) != x.shape[axis]:
        raise CompileError(f"an axis of {x.shape[axis]} cannot be split into {sizes}")
    return [x.slice({axis: slice(*ends)}) for ends in pairwise([0, *accumulate(sizes)])]


@converts("Slice")
def _slice(_: Node, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    bounds = enumerate(zip(static(begin, "begin"), static(size, "size")))
    return x.slice({axis: slice(at, None if n == -1 else at + n) for axis, (at, n) in bounds})


@converts("StridedSlice")
def _strided_slice(node: Node, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    def entry(position: int, start: int, stop: int, step: int) -> object:
        """What NumPy's index has at this position."""

        def masked(name: str) -> bool:
            return bool(node.attribute(f"{name}_mask", 0) >> position & 1)

        if masked("ellipsis"):
            return ...
        if masked("new_axis"):
            return None
        if masked("shrink_axis"):
            return start
        return slice(None if masked("begin") else start, None if masked("end") else stop, step)

    bounds = zip(static(begin, "begin"), static(end, "end"), static(strides, "strides"))
    index: list[Any] = [entry(position, *limits) for position, limits in enumerate(bounds)]
    shape = np.broadcast_to(0, x.shape)[tuple(index)].shape
    kept = [item for item in index if item is not None]
    gap = kept.index(...) if ... in kept else len(kept)
    slices = {
        position if position < gap else position - len(kept): (
            slice(item, item + 1 or None) if isinstance(item, int) else item
        )
        for position, item in enumerate(kept)
        if item is not ...
    }
    return x.slice(slices).reshape(*shape)


@converts("Tile")
def _tile(_: Node, x: Tensor, multiples: Tensor) -> Tensor:
    pairs = list(zip(static(multiples, "multiples"), x.shape, strict=True))
    spaced = x.reshape(*(n for extent in x.shape for n in (1, extent)))
    return spaced.broadcast_to([n for pair in pairs for n in pair]).reshape(
        *(a * b for a, b in pairs)
    )


@converts("Gather", "GatherV2")
def _gather(node: Node, x: Tensor, indices: Tensor, axis: Tensor | None = None) -> Tensor:
    if node.attribute("batch_dims", 0):
        raise CompileError("batch_dims is not supported")
    along = x.axis(*static(axis, "axis")) if axis else 0
    return x.take(movement.positions(indices, x.shape[along]), along)


@converts("Pad", "PadV2", "MirrorPad")
def _pad(node: Node, x: Tensor, paddings: Tensor, fill: Tensor | None = None) -> Tensor:
    flat = static(paddings, "paddings")
    if len(flat) != 2 * x.rank or min(flat, default=0) < 0:
        raise CompileError(f"paddings is {flat}, but needs two widths for each of {x.rank} axes")
    widths = list(zip(flat[::2], flat[1::2]))
    if node.op == "MirrorPad":
        mode = node.choice("mode", "", ("REFLECT", "SYMMETRIC"))
        return movement.pad_from_within(x, widths, mode.lower())
    return movement.pad(x, widths, fill or x.constant(0))
