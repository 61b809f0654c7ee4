"""What several commands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcompile.runtime import MOST_THREADS


class CommandError(Exception):
    """A failure that is the user's to fix. The message names the cause."""


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="local",
        metavar="D",
        help="where to run: local (the default), qemu:CPU or ssh://USER@HOST:PORT",
    )


def add_library(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="LIB", help="a compiled model")
    add_device(parser)
    add_threads(parser, "threads to run on (default: QCOMPILE_THREADS, or the usable cores)")


def add_threads(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--threads", type=_thread_count, metavar="N", help=meaning)


@contextmanager
def blaming(culprit: Path) -> Iterator[None]:
    """`culprit` is the file to name if a model refuses its inputs."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise CommandError(f"{culprit}: {error}") from None


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MOST_THREADS}")
    return int(text)
