"""What several commands share."""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from qcompile.errors import CompileError
from qcompile.runtime import MOST_THREADS
from qcompile.tools.images import RESIZINGS, Preprocessing

_SIZE = re.compile(r"[0-9]+(\.\.[0-9]+)?")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def show(result: Any, options: argparse.Namespace) -> None:
    """Prints what a command's function returned."""
    print(json.dumps(result.as_dict(), indent=2) if options.json else result)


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
    parser.add_argument("--threads", type=thread_count, metavar="N", help=meaning)


def add_cut(parser: argparse._ActionsContainer) -> None:
    """Adds the options that choose a part of the model and its input shapes."""
    add_shapes(parser, "an input's shape; a second one for each input makes a second variant")
    add_names(parser, "--inputs", "start the graph at these tensors")
    add_names(parser, "--outputs", "end the graph at these tensors")
    parser.add_argument(
        "--signature",
        metavar="NAME",
        help="which of a TFLite model's signatures to read (default: that of its first subgraph)",
    )


def add_states(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--state",
        type=_state_pair,
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="feed an output back as an input, inside the context; * matches alike on both sides",
    )


def _state_pair(text: str) -> tuple[str, str]:
    output, _, fed = text.partition("=")
    if not output or not fed:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OUTPUT=INPUT")
    return output, fed


def add_names(parser: argparse._ActionsContainer, flag: str, meaning: str) -> None:
    parser.add_argument(
        flag,
        type=lambda names: names.split(","),
        action="extend",
        default=[],
        metavar="A,B",
        help=meaning,
    )


def add_shapes(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help=f"{meaning}. A size may be a range, LOW..HIGH, and NAME may hold *",
    )
    parser.add_argument(
        "--dim",
        type=_named_size,
        action="append",
        default=[],
        metavar="NAME=N|LOW..HIGH",
        help="the size of each axis that the file calls NAME, or a range for calls to choose in",
    )
    parser.add_argument(
        "--const",
        type=_named_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="make an input a constant: a number, true, false, or a list such as 1,2,3",
    )
    parser.add_argument(
        "--dim-limit",
        type=int,
        metavar="N",
        help="the bound of a size that the graph computes from values, where it has no other",
    )


def shape_options_of(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for what `add_shapes` added."""
    shapes: dict[str, list[tuple[int | str, ...]]] = {}
    for name, shape in options.shape:
        shapes.setdefault(name, []).append(shape)
    return {
        "shapes": shapes,
        "dims": by_name("--dim", options.dim),
        "consts": by_name("--const", options.const),
        "dim_limit": options.dim_limit,
    }


def add_call_sizes(parser: argparse._ActionsContainer, flag: str, meaning: str) -> None:
    """Adds a flag that gives a run-time dimension one size."""
    parser.add_argument(
        flag, type=_one_size, action="append", default=[], metavar="NAME=N", help=meaning
    )


def add_call_shapes(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument(
        "--shape",
        type=_one_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help=meaning,
    )


def by_name(flag: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for name, value in pairs:
        if value != values[name]:
            raise CompileError(f"{flag} gives {name!r} two values")
    return values


def add_normalization(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(
        "images",
        "A pixel of 0 to 255 becomes (pixel * SCALE - MEAN) / STD.\n"
        "With none of the three, an integer input takes the pixels as its quantized values.",
    )
    group.add_argument("--scale", type=_number, help="a number or a fraction (default: 1/255)")
    group.add_argument("--mean", type=_numbers, help="one number, or R,G,B (default: 0)")
    group.add_argument("--std", type=_numbers, help="one number, or R,G,B (default: 1)")
    group.add_argument("--bgr", action="store_true", help="blue first, also in --mean and --std")
    return group


def add_preprocessing(parser: argparse.ArgumentParser) -> None:
    group = add_normalization(parser)
    group.add_argument(
        "--resize",
        choices=RESIZINGS,
        default="crop",
        help="how an image gets the input's proportions (default: crop)",
    )
    group.add_argument(
        "--crop-fraction",
        type=_number,
        default=1.0,
        metavar="F",
        help="the share of the shorter side to keep, such as 224/256 (default: 1)",
    )
    group.add_argument(
        "--bits", type=int, metavar="N", help="the bits in use in 16- or 32-bit images, such as 12"
    )


def preprocessing_of(options: argparse.Namespace) -> Preprocessing:
    return Preprocessing(**{f.name: getattr(options, f.name) for f in fields(Preprocessing)})


def thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MOST_THREADS}")
    return int(text)


def _number(text: str) -> float:
    try:
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, text.strip("[]()").split(",")))


def _named_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, _, shape = text.rpartition("=")
    sizes = [size.strip() for size in shape.split(",")] if shape else []
    if not name or not all(map(_SIZE.fullmatch, sizes)):
        advice = "; an open size needs its range, such as 32..960" * bool({"-1", "?"} & {*sizes})
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224{advice}")
    return name, tuple(int(size) if size.isdecimal() else size for size in sizes)


def _named_size(text: str) -> tuple[str, str]:
    name, _, size = text.rpartition("=")
    if not name or not _SIZE.fullmatch(size.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=N or NAME=LOW..HIGH")
    return name, size.strip()


def _one_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=N")
    return name, int(size)


def _one_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, shape = _named_shape(text)
    if any(isinstance(size, str) for size in shape):
        raise argparse.ArgumentTypeError(f"{text!r} has a range, but a call has one size")
    return name, shape


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    with suppress(ValueError):
        values = json.loads(f"[{value.lower()}]")
        if name and values:
            return name, values if values[1:] else values[0]
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=16000 or NAME=1,2,3")
