"""Times a model that takes camera frames against the plain one, whose input is ready.

    python -m benchmarks.pixels MODEL --pixels bgr [--mean ... and other options of compile]

The exit status is 1 if it takes over 1.03 times as long.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import qcompile
from benchmarks.tables import print_header, print_row
from qcompile.cli.common import add_normalization, add_threads
from qcompile.cli.compile import add_model_and_target, add_model_options, model_options_of
from qcompile.devices import random_inputs
from qcompile.support.pixels import PIXEL_KINDS
from qcompile.tools.race.timing import take_turns

LIMIT = 1.03
ROUNDS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_and_target(parser)
    add_model_options(parser)
    add_threads(parser, "threads to run on (default: the usable cores)")
    add_normalization(parser).add_argument("--pixels", choices=PIXEL_KINDS, required=True)
    options = parser.parse_args()
    shared = {"target": options.target, **model_options_of(options)}
    framed = {key: getattr(options, key) for key in ("pixels", "scale", "mean", "std", "bgr")}
    calls = []
    with tempfile.TemporaryDirectory() as folder:
        for name, own in ("plain.so", {}), ("framed.so", framed):
            qcompile.compile(options.model, Path(folder, name), **shared, **own)
            model = qcompile.load(Path(folder, name), options.threads)
            calls.append(partial(model.run, random_inputs(model.inputs)))
    plain, with_frames = take_turns(calls, ROUNDS)
    print_header("Model", "Plain, ms", "With `--pixels`, ms", "Ratio")
    times = (f"{1000 * seconds:.3f}" for seconds in (plain, with_frames))
    print_row(options.model.name, *times, f"{with_frames / plain:.3f}")
    sys.exit(with_frames > LIMIT * plain)


if __name__ == "__main__":
    main()
