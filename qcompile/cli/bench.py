"""Time a library's calls on random inputs."""

import argparse

import qcompile
from qcompile.cli.common import add_json, add_library, show

EXAMPLE = "qcompile bench model.so --threads 2 --per-layer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library(parser)
    parser.add_argument(
        "--per-layer",
        action="store_true",
        help="also give each layer's time, and its fraction of the device's measured peak",
    )
    add_json(parser)


def execute(options: argparse.Namespace) -> None:
    timing = qcompile.bench(
        options.library, device=options.device, threads=options.threads, per_layer=options.per_layer
    )
    show(timing, options)
