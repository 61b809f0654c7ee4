"""Time models against their own runtime on a board, and print a table that is safe to share."""

import argparse
from pathlib import Path

import qcompile
from qcompile.cli.common import add_call_sizes, add_json, by_name, show, thread_count
from qcompile.cli.compile import add_model_options, model_options_of
from qcompile.targets.platforms import PLATFORMS

EXAMPLE = "qcompile race model.tflite --device ssh://pi@board --python venv/bin/python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", type=Path, nargs="+", metavar="MODEL", help="ONNX, TFLite or GraphDef files"
    )
    parser.add_argument(
        "--device",
        default="local",
        metavar="D",
        help="where to race: local (the default) or ssh://USER@HOST:PORT",
    )
    parser.add_argument(
        "--python",
        metavar="PROGRAM",
        help="the device's interpreter that has onnxruntime, ai_edge_litert or tflite_runtime "
        "(default: a board's python3, or this one); nothing is installed",
    )
    parser.add_argument(
        "--target",
        metavar="T",
        help="one of `qcompile targets`, or a profile's file (default: the best for the device)",
    )
    parser.add_argument(
        "--platform",
        choices=PLATFORMS,
        help="the system's C library (default: the device's; with --target, the profile's)",
    )
    parser.add_argument(
        "--threads",
        type=lambda counts: [*map(thread_count, counts.split(","))],
        action="extend",
        default=[],
        metavar="N,N",
        help="the thread counts to race at (default: one, and all usable cores)",
    )
    parser.add_argument(
        "--records", type=Path, metavar="FILE", help="use the schedules that `qcompile tune` found"
    )
    add_call_sizes(parser, "--at", "the size to race a run-time dimension at (default: typical)")
    add_json(parser)
    add_model_options(parser)


def execute(options: argparse.Namespace) -> None:
    table = qcompile.race(
        options.models,
        device=options.device,
        target=options.target,
        platform=options.platform,
        threads=options.threads,
        python=options.python,
        records=options.records,
        at=by_name("--at", options.at),
        **model_options_of(options),
    )
    show(table, options)
