"""Times the layers that quantized compilers are often slow on, each against an easier twin.

    python -m benchmarks.cliffs [KIND...] [--target x86-64-avx2]

The ratio is that of the times for one multiply-add, on one thread. The exit status is 1 if one is
over its limit.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qcompile
from benchmarks.tables import print_header, print_row
from qcompile.devices import random_inputs
from qcompile.layers import read_layers
from qcompile.tools.race.timing import take_turns
from tests.onnx_models import ModelBuilder, random_array

Network = Callable[[ModelBuilder], str]

RNG = np.random.default_rng(0)
NO_CLIFF = 2


class Case(NamedTuple):
    title: str
    network: Network
    twin_title: str
    twin: Network
    limit: float


def weights(b: ModelBuilder, shape: tuple[int, ...], quantized: bool = True) -> str | np.ndarray:
    values = random_array(RNG, shape, "int8")
    return b.dequantize(values, 0.001, np.int8(0)) if quantized else values / np.float32(1000)


def stack(b: ModelBuilder, quantized: bool) -> str:
    x = b.input("x", [1, 3, 224, 224])
    for inputs in (3, 16, 16, 16, 16):
        x = b.qdq(x, 0.05, np.uint8(128)) if quantized else x
        x = b.node(
            "Conv", x, weights(b, (16, inputs, 3, 3), quantized), strides=[2, 2], pads=[1] * 4
        )
    return b.qdq(x, 0.05, np.uint8(128)) if quantized else x


def convolution(
    b: ModelBuilder,
    inputs: int,
    outputs: int,
    window: tuple[int, int] = (3, 3),
    size: int = 56,
    stride: int = 1,
    dilation: int = 1,
    dtype: str = "uint8",
    depthwise: bool = False,
) -> str:
    """A convolution whose input and output have their channels last, so no transpose is timed."""
    zero = np.dtype(dtype).type(7)
    x = b.dequantize(b.input("x", [1, size, size, inputs], dtype), 0.05, zero)
    y = b.node(
        "Conv",
        b.node("Transpose", x, perm=[0, 3, 1, 2]),
        weights(b, (outputs, 1 if depthwise else inputs, *window)),
        strides=[stride] * 2,
        dilations=[dilation] * 2,
        pads=[(extent - 1) * dilation // 2 for extent in window] * 2,
        group=inputs if depthwise else 1,
    )
    return b.node("Transpose", b.quantize(y, 0.05, zero), perm=[0, 2, 3, 1])


def attention(b: ModelBuilder, quantized: bool) -> str:
    dtype = "int8" if quantized else "float32"
    q, k = b.input("q", [12, 197, 64], dtype), b.input("k", [12, 64, 197], dtype)
    if not quantized:
        return b.node("MatMul", q, k)
    scores = b.node("MatMul", b.dequantize(q, 0.05, np.int8(3)), b.dequantize(k, 0.05, np.int8(-5)))
    return b.quantize(scores, 2.0, np.int8(1))


def dynamic_convolution(b: ModelBuilder, quantized: bool) -> str:
    x, shape = b.input("x", [1, 128, 1000]), (128, 128, 3)
    if not quantized:
        return b.node("Conv", x, weights(b, shape, quantized), pads=[1, 1])
    values, scale, zero = b.node("DynamicQuantizeLinear", x, outputs=3)
    accumulators = b.node(
        "ConvInteger", values, random_array(RNG, shape, "int8"), zero, pads=[1, 1]
    )
    return b.node("Mul", b.node("Cast", accumulators, to=1), b.node("Mul", scale, 0.001))


def against_float(title: str, network: Callable[..., str]) -> Iterator[Case]:
    yield Case(
        title, partial(network, quantized=True), "float", partial(network, quantized=False), 1
    )


def signedness() -> Iterator[Case]:
    layer = partial(convolution, inputs=64, outputs=64)
    yield Case("int8, 3x3, 64 channels", partial(layer, dtype="int8"), "uint8", layer, 1.1)


def depthwise() -> Iterator[Case]:
    @cache
    def layer(channels: int, **shape: object) -> Network:
        return partial(convolution, inputs=channels, outputs=channels, depthwise=True, **shape)

    for channels in (22, 24, 32):
        if channels != 32:
            yield Case(f"3x3, {channels} channels", layer(channels), "32", layer(32), NO_CLIFF)
        for title, shape, twin in (
            ("4x4 stride 2", {"window": (4, 4), "stride": 2}, {"stride": 2}),
            ("7x7", {"window": (7, 7)}, {}),
            ("1x9", {"window": (1, 9)}, {}),
            ("3x3 dilation 2", {"dilation": 2}, {}),
        ):
            pair = layer(channels, **shape), "3x3", layer(channels, **twin)
            yield Case(f"{title}, {channels} channels", *pair, NO_CLIFF)


def first_layers() -> Iterator[Case]:
    """Three input channels against four. Padding them to four would give a ratio of 4/3."""
    for window, outputs in ((3, 32), (7, 64)):
        layer = partial(convolution, outputs=outputs, window=(window, window), size=224, stride=2)
        pair = partial(layer, inputs=3), "4 inputs", partial(layer, inputs=4)
        yield Case(f"{window}x{window} stride 2, 3 inputs", *pair, 1.5)


KINDS: dict[str, Callable[[], Iterator[Case]]] = {
    "stack": partial(against_float, "five 3x3 stride 2, float in and out", stack),
    "signed": signedness,
    "depthwise": depthwise,
    "first": first_layers,
    "attention": partial(against_float, "12x197x64 by 12x64x197", attention),
    "dynamic": partial(against_float, "1-D, quantized at run time", dynamic_convolution),
}


@cache
def prepared(network: Network, target: str) -> tuple[Callable[[], object], int, str]:
    """A call, its multiply-adds, and the method of its largest layer."""
    with tempfile.TemporaryDirectory() as folder:
        b, library = ModelBuilder(), Path(folder, "model.so")
        qcompile.compile(b.save(Path(folder, "model.onnx"), network(b)), library, target=target)
        model = qcompile.load(library, threads=1)
        (layers,) = read_layers(library)[model.level]
    method = max(layers, key=lambda layer: layer.multiply_adds).method
    call = partial(model, *random_inputs(model.inputs).values())
    return call, sum(layer.multiply_adds for layer in layers), method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)}")
    parser.add_argument("--target", default="host")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - KINDS.keys():
        parser.error(f"unknown kinds: {', '.join(unknown)}")

    print_header("Kind", "Case", "Method", "ms", "Twin", "Twin's ms", "Ratio", "Limit", "Holds")
    holds = []
    for kind in arguments.kinds or KINDS:
        for case in KINDS[kind]():
            calls, work, methods = zip(
                *(prepared(n, arguments.target) for n in (case.network, case.twin)), strict=True
            )
            times = take_turns(calls, rounds=9, seconds=0.01, pause=0)
            ratio = (times[0] / work[0]) / (times[1] / work[1])
            holds.append(ratio <= case.limit)
            own, twin = (f"{1e3 * seconds:.3g}" for seconds in times)
            verdict = f"{ratio:.2f}", case.limit, "yes" if holds[-1] else "NO"
            print_row(kind, case.title, methods[0], own, case.twin_title, twin, *verdict)
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
