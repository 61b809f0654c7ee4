"""What several commands share."""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qcompile.runtime import MOST_THREADS, Model


class CommandError(Exception):
    """A failure that is the user's to fix. The message names the cause."""


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_library(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="LIB", help="a compiled model")
    add_threads(parser, "threads to run on (default: QCOMPILE_THREADS, or the usable cores)")


def add_threads(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--threads", type=_thread_count, metavar="N", help=meaning)


def run_model(
    model: Model, inputs: Mapping[str, np.ndarray], culprit: Path
) -> dict[str, np.ndarray]:
    """`culprit` is the file to name if the model refuses the inputs."""
    try:
        return model.run(inputs)
    except (TypeError, ValueError) as error:
        raise CommandError(f"{culprit}: {error}") from None


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MOST_THREADS}")
    return int(text)
