"""Elementwise ops of two tensors, and concatenation."""

import numpy as np

from qcompile import ops
from qcompile.frontends.layers.activations import clip
from qcompile.frontends.tensor import Tensor, concat
from qcompile.frontends.tflite import fixed
from qcompile.frontends.tflite.converters.arithmetic import COMPARISONS
from qcompile.frontends.tflite.fixed import Multiplier
from qcompile.frontends.tflite.node import Encoding, Node, reproduces
from qcompile.ops.fixed_point import Term, combine


def _encodings(node: Node) -> tuple[Encoding, Encoding, Encoding]:
    return node.encoding(0), node.encoding(1), node.output_encoding


def _size(x: Encoding) -> int:
    return max(map(abs, x.bounds))


def _combined(node: Node, operation: str, left: Term, right: Term) -> Tensor:
    return node.input(0).call(combine, node.input(1), operation, left, right)


def _finished(node: Node, value: Tensor, size: int, multiplier: np.floating) -> Tensor:
    """The output for a `value` of at most that `size`."""
    y = node.output_encoding
    lowest, _ = y.codes_within(node.activation)
    codes = fixed.requantize(value, (-size, size), Multiplier.of(multiplier), y, lowest)
    return node.activated(codes)


def _aligned(node: Node, operation: str, lift: int) -> tuple[Tensor, int, np.float64]:
    """A sum or a difference, a bound on its size, and its scale."""
    a, b, _ = _encodings(node)
    common = np.float64(2 * max(a.scale, b.scale))
    left, right = (Multiplier.of(x.scale / common).term(x.zero, lift) for x in (a, b))
    size = _size(a) + _size(b) << lift - 1
    return _combined(node, operation, left, right), size, common / 2**lift


@reproduces("ADD", "SUB")
def _add(node: Node) -> Tensor:
    *inputs, y = encodings = _encodings(node)
    powers = np.log2([x.scale for x in encodings])
    whole = np.abs(powers - powers.round()).max() < 1e-3
    if y.dtype == "int16" and whole and node.option("pot_scale_int16"):
        shifts = (powers[2].round() - powers[:2].round()).astype(int).clip(0, 31)
        left, right = (Term(x.zero, shift=shift) for x, shift in zip(inputs, shifts))
        return node.activated(fixed.to_codes(_combined(node, node.op.lower(), left, right), y))
    value, size, scale = _aligned(node, node.op.lower(), 15 if y.dtype == "int16" else 20)
    return _finished(node, value, size, scale / y.scale)


@reproduces("SQUARED_DIFFERENCE")
def _squared_difference(node: Node) -> Tensor:
    node.input().expect("int8", "uint8")
    value, size, scale = _aligned(node, "sub", 7)
    return _finished(node, value * value, size**2, scale * scale / node.output_encoding.scale)


def _product(node: Node) -> Tensor:
    return _combined(node, "mul", Term(node.encoding(0).zero), Term(node.encoding(1).zero))


@reproduces("MUL")
def _multiply(node: Node) -> Tensor:
    a, b, y = _encodings(node)
    return _finished(node, _product(node), _size(a) * _size(b), a.scale * b.scale / y.scale)


@reproduces("PRELU")
def _prelu(node: Node) -> Tensor:
    x, slope, y = _encodings(node)
    value = fixed.centered(node.input(), x.zero)
    above = _finished(node, value, _size(x), x.scale / y.scale)
    product = value * fixed.centered(node.input(1), slope.zero)
    below = _finished(node, product, _size(x) * _size(slope), x.scale * slope.scale / y.scale)
    return (value < 0).select(below, above)


@reproduces("DIV")
def _divide(node: Node) -> Tensor:
    """LiteRT fails on a divisor of zero. Here that acts as one step."""
    a, b, y = _encodings(node)
    dividend, divisor = fixed.centered(node.input(0), a.zero), fixed.centered(node.input(1), b.zero)
    dividend = (divisor < 0).select(-dividend, dividend)
    inverse, zeros = fixed.reciprocal(clip(divisor.apply("abs"), 1))
    headroom = fixed.leading_zeros((dividend < 0).select(-dividend - 1, dividend)) - 1
    multiplier = Multiplier.of(a.scale / (b.scale * y.scale))
    quotient = fixed.times(fixed.times(dividend << headroom, inverse), multiplier.fraction)
    count = headroom - zeros + (31 - multiplier.exponent)
    steps = (count > 31).select(count.constant(0), fixed.shift_down(quotient, clip(count, 0, 31)))
    return node.activated(fixed.to_codes(steps, y))


@reproduces(*COMPARISONS)
def _compare(node: Node) -> Tensor:
    left, right = (Multiplier.of(x.scale).term(x.zero, 8) for x in map(node.encoding, (0, 1)))
    return _combined(node, "sub", left, right).apply(node.op.lower(), 0)


@reproduces("CONCATENATION")
def _concatenation(node: Node) -> Tensor:
    y = node.output_encoding

    def rescaled(codes: Tensor, x: Encoding) -> Tensor:
        if x == y:
            return codes
        ratio = x.scale * (1 / y.scale)
        steps = codes.astype("float32") * ratio + -x.zero * ratio
        return steps.call(ops.quantize_away, codes.constant(y.zero))

    parts = [rescaled(part, node.encoding(n)) for n, part in enumerate(node.all_inputs())]
    return node.activated(concat(parts, node.option("axis")))
