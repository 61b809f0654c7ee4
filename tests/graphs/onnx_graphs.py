"""Random ONNX graphs in int8, uint8 and int16, as QDQ or with QOperator's integer ops."""

import math

import numpy as np

from qcompile.graph import dims
from tests.graphs.growth import RandomGraph, pad, padded_shape, slice_end, strided_slice, typical
from tests.onnx_models import random_array

_QLINEAR = {"Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"}


class OnnxGraph(RandomGraph):
    """With `qoperator`, an op that has no integer form is still written as QDQ."""

    channel_axis = 1

    def __init__(self, builder, seed, cut=False, prefix=None, *, qoperator):
        super().__init__(builder, seed, cut, prefix)
        self.qoperator, self._reals = qoperator, {}
        self.grow(self.pick(*["int8", "uint8"] * 6, *["int16"] * (not qoperator)))

    @property
    def layers(self):
        return _LAYERS

    def declare_input(self, x):
        self.b.input(x.name, x.shape, x.dtype)

    def start(self, shape, dtype):
        if self.rng.random() < 0.8:
            return self.input(shape, dtype)
        x = self.input(shape, "float32")
        self.tensors.remove(x)
        y = self.new(shape, dtype, 3)
        self.b.quantize(x.name, *_parameters(y), outputs=y.name)
        return self.record("QuantizeLinear", [x], y, 0)

    def finish(self, x):
        if self.rng.random() < 0.15:
            y = self.new(x.shape, "float32", x.size)
            self.b.dequantize(x.name, *_parameters(x), outputs=y.name)
            self.record("DequantizeLinear", [x], y, 0)
        elif isinstance(x.shape[1], int) and self.rng.random() < 0.3:
            self.pick(_labels, _partial_block)(self, x)

    def real(self, x):
        """Exporters either share a DequantizeLinear or give each reader its own."""
        if self.flag() or x.name not in self._reals:
            self._reals[x.name] = self.b.dequantize(x.name, *_parameters(x))
        return self._reals[x.name]

    def quantized(self, op, inputs, real, y, lsbs=1):
        self.b.quantize(real, *_parameters(y), outputs=y.name)
        return self.record(op, inputs, y, lsbs)

    def activated(self, real):
        op, *bounds = self.pick([None], [None], [None], ["Relu"], ["Clip", 0.0, 6.0])
        return self.b.node(op, real, *bounds) if op else real

    def op(self, op, inputs, y, *operands, lsbs=1, **attributes):
        """A float op on `inputs`, or its QLinear form."""
        if self.qoperator and op in _QLINEAR:
            triples = [part for x in inputs for part in (x.name, *_parameters(x))]
            op = f"com.microsoft.QLinear{op}"
            self.b.node(op, *triples, *_parameters(y), outputs=y.name, **attributes)
            return self.record(op, inputs, y, lsbs)
        real = self.b.node(op, *map(self.real, inputs), *operands, **attributes)
        return self.quantized(op, inputs, self.activated(real) if op == "Add" else real, y, lsbs)

    def moved(self, op, x, shape, *operands, **attributes):
        """An op that computes no new values. In QDQ, its result may have another encoding."""
        y = self.like(x, tuple(shape))
        if not self.can_grow(y, 1):
            return None
        if self.qoperator:
            self.b.node(op, x.name, *operands, outputs=y.name, **attributes)
            return self.record(op, [x], y, 0)
        if self.rng.random() < 0.25:
            y = self.new(shape, x.dtype, x.size)
        return self.op(op, [x], y, *operands, lsbs=int(y.encoding != x.encoding), **attributes)

    def padded(self, x, widths):
        shape, pads = padded_shape(x, widths), np.transpose(widths).ravel()
        mode = self.pick(*["constant"] * 4, "edge", "reflect")
        if mode != "constant" and all(np.max(widths, 1) < typical(x.shape)):
            return self.moved("Pad", x, shape, pads, mode=mode)
        fill = _parameters(x)[1] if self.qoperator else self.pick(None, None, 0.0, -1.3)
        if fill is not None and not self.qoperator:
            return self.op("Pad", [x], self.like(x, shape), pads, fill)
        return self.moved("Pad", x, shape, pads, fill)

    def sliced(self, x, axis, kept):
        bounds = [kept.start], [slice_end(kept)], [axis], [kept.step]
        return self.moved("Slice", x, x.with_extent(axis, len(kept)), *bounds)

    def weights(self, x, shape, axis):
        """Quantized values, scales and zero points that keep the size of `x`, and an int32 bias."""
        channels = shape[axis]
        dtype = "uint8" if x.dtype == "uint8" and self.rng.random() < 0.3 else "int8"
        spread = self.rng.uniform(0.3, 2, self.pick((), (channels,)))
        scale = np.float32((channels / math.prod(shape)) ** 0.5 / 64 * spread)
        zero = np.full(scale.shape, self.between(100, 150) * (dtype == "uint8"), dtype)
        bias = random_array(self.rng, channels) / (scale * x.scale)
        bias = bias.clip(-(2**30), 2**30).astype("int32")
        return (random_array(self.rng, shape, dtype), scale, zero), bias

    def window(self, x, taps, dilation=1):
        """The height and width of the result, and the attributes."""
        strides = self.pick((1, 1), (1, 1), (2, 2), (self.between(1, 3), self.between(1, 3)))
        spans = np.subtract(taps, 1) * dilation
        pads = np.array([spans // 2, spans - spans // 2])
        if all(spans < typical(x.shape[2:])):
            pads = self.pick(pads, pads, 0 * pads, pads * [[0], [1]])
        attributes = {"kernel_shape": taps, "strides": strides, "pads": pads.ravel().tolist()}
        return (x.shape[2:] + pads.sum(0) - spans - 1) // strides + 1, attributes

    def taps(self):
        return self.pick((1, 1), (3, 3), (3, 3), (self.between(1, 5), self.between(1, 5)))


def _parameters(x):
    return x.scale, np.array(x.zero, x.dtype)


def _real_weights(g, x, w, bias, axis):
    bias_scale = w[1] * x.scale
    return g.b.dequantize(*w, axis=axis), g.b.dequantize(bias, bias_scale, axis=0)


def convolution(g, x, depthwise=False, same_size=False):
    taps, dilation, depth = g.taps(), g.pick(1, 1, 1, 2), x.shape[1]
    if depthwise:
        groups, channels = depth, depth * g.pick(1, 1, 1, 2)
    else:
        taps, groups = g.pick((1, 1), taps), 2 if depth % 2 == 0 and g.rng.random() < 0.1 else 1
        channels = -(-g.pick(g.channels(), depth) // groups) * groups
    if not g.can_grow(x, channels / depth):
        return None
    size, attributes = g.window(x, taps, dilation)
    if same_size:
        spans = np.subtract(taps, 1) * dilation
        size, attributes = (
            x.shape[2:],
            {"pads": np.ravel([spans // 2, spans - spans // 2]).tolist()},
        )
    attributes |= {"group": groups, "dilations": [dilation] * 2}
    w, bias = g.weights(x, [channels, depth // groups, *taps], 0)
    y = g.new([x.shape[0], channels, *size], x.dtype, x.size + 2)
    if g.qoperator:
        operands = x.name, *_parameters(x), *w, *_parameters(y), bias
        g.b.node("QLinearConv", *operands, outputs=y.name, **attributes)
        return g.record("QLinearConv", [x], y, 0)
    real = g.b.node("Conv", g.real(x), *_real_weights(g, x, w, bias, 0), **attributes)
    return g.quantized("Conv", [x], g.activated(real), y)


def depthwise_convolution(g, x):
    return convolution(g, x, depthwise=True)


def transposed_convolution(g, x):
    (batch, depth, height, width), channels, taps = x.shape, g.between(1, 20), g.pick(2, 4)
    if not g.can_grow(x, 4 * channels / depth):
        return None
    operands = _real_weights(g, x, *g.weights(x, [depth, channels, taps, taps], 1), 1)
    y = g.new([batch, channels, 2 * height, 2 * width], x.dtype, x.size + 2)
    return g.op("ConvTranspose", [x], y, *operands, strides=[2, 2], pads=[taps // 2 - 1] * 4)


def matmul(g, x):
    y = g.new(x.with_extent(3, g.channels()), x.dtype, x.size + 2)
    if not g.can_grow(y, 1):
        return None
    w, _ = g.weights(x, [x.shape[3], y.shape[3]], 1)
    if g.qoperator:
        g.b.node("QLinearMatMul", x.name, *_parameters(x), *w, *_parameters(y), outputs=y.name)
        return g.record("QLinearMatMul", [x], y, 0)
    return g.op("MatMul", [x], y, g.b.dequantize(*w, axis=1))


def _classifier(g, x):
    """Flatten and Gemm, and back to rank 4."""
    if not g.can_grow(x, 20):
        return None
    y = g.new([x.shape[0], g.channels(), 1, 1], x.dtype, x.size + 2)
    w, bias = g.weights(x, [y.shape[1], math.prod(x.shape[1:])], 0)
    if g.qoperator:
        operands = g.b.node("Flatten", x.name), *_parameters(x), *w, bias, *_parameters(y)
        rows = g.b.node("com.microsoft.QGemm", *operands, transB=1)
        g.b.node("Reshape", rows, list(y.shape), outputs=y.name)
        return g.record("QGemm", [x], y, 0)
    flat = g.b.qdq(g.b.node("Flatten", g.real(x)), *_parameters(x))
    rows = g.b.node("Gemm", flat, *_real_weights(g, x, w, bias, 0), transB=1)
    rows = g.b.qdq(rows, *_parameters(y))
    return g.quantized("Gemm", [x], g.b.node("Reshape", rows, list(y.shape)), y)


def pool(g, x):
    size, attributes = g.window(x, g.pick((2, 2), g.taps()))
    shape = [*x.shape[:2], *size]
    if g.flag():
        return g.moved("MaxPool", x, shape, **attributes)
    y = g.pick(g.like(x, shape), g.new(shape, x.dtype, x.size))
    return g.op("AveragePool", [x], y, count_include_pad=g.between(0, 1), **attributes)


def global_pool(g, x):
    return g.op("GlobalAveragePool", [x], g.new([*x.shape[:2], 1, 1], x.dtype, x.size))


def resize(g, x):
    shape, scales = [*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]], [1.0, 1.0, 2.0, 2.0]
    if g.flag() or not g.can_grow(x, 4):
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.moved("Resize", x, shape, None, scales, **attributes)
    return g.op("Resize", [x], g.new(shape, x.dtype, x.size), None, scales, mode="linear")


def arithmetic(g, x):
    op = g.pick("Add", "Add", "Add", "Mul", "Mul", "Sub", "Max")
    if g.rng.random() < 0.25:
        other = g.new(g.broadcast_shape(x), x.dtype, g.pick(0.5, 2))
        g.b.constant(random_array(g.rng, other.shape, x.dtype), other.name)
    elif (other := g.partner(x)) is None:
        return None
    y = g.new(x.shape, x.dtype, x.size * other.size if op == "Mul" else x.size + other.size)
    return g.op(op, g.pick([x, other], [other, x]), y)


def unary(g, x):
    op = g.pick("Relu", "LeakyRelu", "HardSwish", "Abs", "Neg", "Sigmoid", "Tanh", "Softmax")
    size = 1 if op in ("Sigmoid", "Tanh", "Softmax") else x.size
    attributes = {"LeakyRelu": {"alpha": g.pick(0.1, 0.25)}, "Softmax": {"axis": g.pick(1, 3)}}
    return g.op(op, [x], g.new(x.shape, x.dtype, size), **attributes.get(op, {}))


def gated(g, x):
    """SiLU, or squeeze and excitation."""
    gate = x if g.flag() else global_pool(g, x)
    gate = g.op("Sigmoid", [gate], g.new(gate.shape, x.dtype, 1))
    return g.op("Mul", [x, gate], g.new(x.shape, x.dtype, x.size))


def concat(g, x):
    axis = g.axis()
    if not g.can_grow(x, 3):
        return None
    parts = [x, *filter(None, (g.partner(x, axis) for _ in range(g.pick(1, 1, 2))))]
    parts, shape = (
        g.pick(parts, parts[::-1]),
        x.with_extent(axis, sum(p.shape[axis] for p in parts)),
    )
    y = g.pick(g.like(x, shape), g.new(shape, x.dtype, max(part.size for part in parts)))
    if not g.qoperator:
        return g.op("Concat", parts, y, axis=axis)
    triples = [each for part in parts for each in (part.name, *_parameters(part))]
    g.b.node("com.microsoft.QLinearConcat", *_parameters(y), *triples, outputs=y.name, axis=axis)
    return g.record("QLinearConcat", parts, y, 1)


def _partial_block(g, x):
    """YOLO's block: some channels go through one more layer, and all are joined and mixed."""
    if not g.can_grow(x, 150 / x.shape[1]) or not (y := convolution(g, x, same_size=True)):
        return
    part = g.sliced(y, 1, range(y.shape[1] // 2, y.shape[1]))
    if inner := convolution(g, part, depthwise=g.rng.random() < 0.2, same_size=True):
        joined = g.like(y, y.with_extent(1, y.shape[1] + inner.shape[1]))
        convolution(g, g.op("Concat", g.pick([y, inner], [inner, y]), joined, axis=1))


def _labels(g, x):
    """The end of a segmentation model."""
    if y := resize(g, x):
        op, labels = g.pick("ArgMax", "ArgMin"), g.new(y.with_extent(1, 1), "float32", y.shape[1])
        g.b.node("Cast", g.b.node(op, g.real(y), axis=1), to=1, outputs=labels.name)
        g.record(op, [y], labels, 0)


def _split(g, x):
    axis = g.axis()
    if x.shape[axis] < 2:
        return None
    sizes = [first := g.between(1, x.shape[axis] - 1), x.shape[axis] - first]
    reals = g.b.node("Split", g.real(x), sizes, axis=axis, outputs=2)
    parts = [g.like(x, x.with_extent(axis, size)) for size in sizes]
    pairs = zip(reals, parts, strict=True)
    return g.pick(*[g.quantized("Split", [x], real, y, 0) for real, y in pairs])


def _rearrange(g, x):
    (batch, depth, height, width), order = x.shape, g.rng.permutation(4).tolist()
    picks = g.rng.integers(0, x.shape[axis := g.axis()], g.between(1, 9))
    merged = g.pick([batch, depth, 1, height * width], [batch, height, depth, width])
    moves = [
        ("Transpose", np.take(x.shape, order), [], {"perm": order}),
        ("Reshape", merged, [merged], {}),
        ("Gather", x.with_extent(axis, len(picks)), [picks], {"axis": axis}),
    ]
    if depth % 4 == 0 and not g.qoperator:
        attributes = {"blocksize": 2, "mode": g.pick("DCR", "CRD")}
        moves.append(("DepthToSpace", [batch, depth // 4, height * 2, width * 2], [], attributes))
    op, shape, operands, attributes = g.pick(*moves)
    return g.moved(op, x, shape, *operands, **attributes)


def requantize(g, x):
    y = g.new(x.shape, g.pick("int8", "uint8"), x.size)
    return g.quantized("requantize", [x], g.real(x), y)


def _float_op(g, x, real, shape):
    """One float op that keeps the size of its values, and the shape of its result."""
    axis, order = g.axis(), g.rng.permutation(4).tolist()
    widths = [(g.between(0, 2), g.between(0, 2)) if n == axis else (0, 0) for n in range(4)]
    factors = np.float32(
        g.rng.uniform(-1.5, 1.5, g.pick([], [shape[1] if dims.is_static(shape[1]) else 1, 1, 1]))
    )
    extent = shape[axis]
    padded, doubled, halved = (
        [*shape[:axis], new, *shape[axis + 1 :]]
        for new in (extent + sum(widths[axis]), 2 * extent, (extent + 1) // 2)
    )
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    op, operands, attributes, result = g.pick(
        (g.pick("Relu", "Neg", "Abs", "Tanh", "HardSwish", "LeakyRelu"), [], {}, shape),
        ("Clip", sorted(g.rng.uniform(-x.size, x.size, 2).tolist()), {}, shape),
        (g.pick("Add", "Sub", "Mul", "Max", "Min", "PRelu"), [factors], {}, shape),
        (g.pick("Add", "Max"), [g.real(x) if tuple(shape) == x.shape else real], {}, shape),
        (g.pick("MaxPool", "AveragePool"), [], window, shape),
        ("Pad", [np.transpose(widths).ravel(), g.pick(None, 0.7, -50.0)], {}, padded),
        ("Slice", [[0], [2**31 - 1], [axis], [2]], {}, halved),
        ("Concat", [real], {"axis": axis}, doubled),
        ("Transpose", [], {"perm": order}, np.take(shape, order).tolist()),
    )
    return g.b.node(op, real, *operands, **attributes), result


def float_island(g, x):
    """Several ops with nothing quantized between them, which the passes move and merge."""
    if not g.can_grow(x, 4):
        return None
    real, shape, ops = g.real(x), x.shape, []
    for position in range(g.between(2, 4)):
        if position < 2 and g.rng.random() < 0.25 and dims.is_static(shape[1]):
            channels, taps = g.between(1, shape[1] + 8), g.pick(1, 3)
            w, bias = g.weights(x, [channels, shape[1], taps, taps], 0)
            real = g.b.node("Conv", real, *_real_weights(g, x, w, bias, 0), pads=[taps // 2] * 4)
            shape = [shape[0], channels, *shape[2:]]
        else:
            real, shape = _float_op(g, x, real, shape)
        ops.append(real.rstrip("0123456789"))
    return g.quantized("+".join(ops), [x], real, g.new(shape, x.dtype, x.size + 1))


_LAYERS = [
    *[float_island] * 5,
    *[convolution, depthwise_convolution, pad, unary, concat, _rearrange] * 3,
    *[arithmetic] * 7,
    *[convolution, pool, pool, strided_slice, strided_slice, transposed_convolution, matmul],
    *[_classifier, global_pool, resize, gated, _split, requantize],
]
