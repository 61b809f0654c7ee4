"""Compile a model into a shared library and a C header."""

import argparse
import json
from contextlib import suppress
from pathlib import Path

import qcompile
from qcompile.cli.common import add_json, add_threads

EXAMPLE = "qcompile compile model.onnx -o model.so --shape input=1,3,224,224"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an ONNX, TFLite or frozen GraphDef file"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="LIB.so",
        help="the library to write; LIB.h goes beside it",
    )
    parser.add_argument(
        "--target",
        default="host",
        metavar="T",
        help="one of `qcompile targets`, or a profile's file (default: host)",
    )
    add_threads(parser, "the thread count to optimize for; the library runs at any")
    parser.add_argument(
        "--records", type=Path, metavar="FILE", help="use the schedules that `qcompile tune` found"
    )
    parser.add_argument(
        "--name", metavar="PREFIX", help="what the C names start with (default: the file's name)"
    )
    add_json(parser)

    model = parser.add_argument_group("model options")
    model.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="an input's shape; a second one for each input makes a second variant",
    )
    for flag, role in (("--inputs", "start"), ("--outputs", "end")):
        model.add_argument(
            flag,
            type=lambda names: names.split(","),
            action="extend",
            default=[],
            metavar="A,B",
            help=f"{role} the graph at these tensors",
        )
    model.add_argument(
        "--rounding",
        choices=["fp32", "tflite"],
        default="fp32",
        help="fp32 (default) as in ONNX Runtime and XNNPACK, or as LiteRT's reference kernels do",
    )
    model.add_argument(
        "--fake-quant",
        choices=["tensorflow", "tract"],
        default="tensorflow",
        help="whose rounding FakeQuantWithMinMaxVars has (default: tensorflow)",
    )
    model.add_argument(
        "--dequantize",
        action="store_true",
        help="compile a float graph with fake-quants, whose inputs and outputs are float",
    )
    model.add_argument(
        "--input-stats",
        type=_named_stats,
        action="append",
        default=[],
        metavar="NAME=MEAN,STD",
        help="check that a quantized input's real values are (code - MEAN) / STD",
    )


def execute(options: argparse.Namespace) -> None:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in options.shape:
        shapes.setdefault(name, []).append(shape)
    report = qcompile.compile(
        options.model,
        options.output,
        target=options.target,
        threads=options.threads,
        records=options.records,
        name=options.name,
        shapes=shapes,
        inputs=options.inputs,
        outputs=options.outputs,
        rounding=options.rounding,
        fake_quant=options.fake_quant,
        dequantize=options.dequantize,
        input_stats=dict(options.input_stats),
    )
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)


def _named_stats(text: str) -> tuple[str, tuple[float, float]]:
    name, _, numbers = text.rpartition("=")
    with suppress(ValueError):
        mean, std = map(float, numbers.split(","))
        if name:
            return name, (mean, std)
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=MEAN,STD")


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    extents = [extent.strip() for extent in shape.split(",")] if shape else []
    if not name or not all(extent.isdecimal() for extent in extents):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, tuple(map(int, extents))
