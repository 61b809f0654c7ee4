"""Tunes each model on this machine, and then races its library with and without the records.

    python -m benchmarks.tuning model.tflite --budget 60
    python -m benchmarks.tuning model.tflite --wrong-caches

With `--wrong-caches`, tuning starts from a profile whose caches are far too small, and then from
one whose caches are far too large. The share recovered is that of the speed which such a profile
loses against the right one. Each run starts with an empty kernel cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import qcompile
from benchmarks.models import add_models, compiled, options_of
from benchmarks.peers import ours
from benchmarks.race import random_feeds
from benchmarks.tables import print_header, print_row
from qcompile.tools.race.timing import turn

QCOMPILE = sys.executable, "-m", "qcompile"
# The bytes of L1 and L2.
WRONG_CACHES = {"4 KB, 16 KB": (4 << 10, 16 << 10), "1 MB, 64 MB": (1 << 20, 64 << 20)}
LEAST_LOSS = 0.02  # a share of a smaller loss would be mostly noise
NOTABLE = 1.1


def run(folder: Path, *words: Any) -> bytes:
    """What a command prints. It keeps its kernels in `folder`."""
    environment = os.environ | {"QCOMPILE_CACHE": str(folder / "cache")}
    return subprocess.check_output([*QCOMPILE, *map(str, words)], env=environment)


def compiled_in(folder: Path, name: str, *words: Any) -> Path:
    run(folder, "compile", *words, "-o", folder / name)
    return folder / name


def tuned_in(folder: Path, words: list[Any], budget: float) -> tuple[Path, dict[str, Any]]:
    """The tuned library, and the tuner's report."""
    words = [*words, "--records", folder / "records.jsonl"]
    report = json.loads(run(folder, "tune", *words, f"--budget={budget}", "--json"))
    return compiled_in(folder, "tuned.so", *words), report


def milliseconds(libraries: list[Path], threads: int, rounds: int) -> list[float]:
    """Times the libraries, reloaded each round since placement in memory affects speed."""
    feeds = random_feeds(libraries[0])
    results = (ours(library, feeds, threads)() for library in libraries)
    first, *others = ([array.tobytes() for array in each.values()] for each in results)
    if any(other != first for other in others):
        sys.exit("tuning changed the model's bits")
    times = np.empty((rounds, len(libraries)))
    for number, row in enumerate(times):
        for column in np.roll(range(len(libraries)), number):
            row[column] = turn(ours(libraries[column], feeds, threads), seconds=0.05, pause=0.01)
    # Ratios within a round, because a machine's speed drifts.
    return list(1e3 * np.median(times[:, 0]) * np.median(times / times[:, :1], axis=0))


def spelled(choice: dict[str, Any]) -> str:
    return " ".join([choice["template"], *(f"{k}={v}" for k, v in choice["knobs"].items())])


def kept(report: dict[str, Any]) -> str:
    titles = (trial["title"] for trial in report["model_trials"] if trial["verdict"] == "kept")
    return "; ".join(title.partition(":")[0] for title in titles) or "nothing"


def print_gain(default: Path, words: list[Any], arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, report = tuned_in(Path(folder), words, arguments.budget)
        before, after = milliseconds([default, library], report["threads"], arguments.rounds)
    times = f"{before:.3g}", f"{after:.3g}", f"{before / after:.2f}"
    print_row(words[0].stem, report["threads"], *times, kept(report))
    # Hints for improving the default rules. They are no part of the table, so they go to stderr.
    for layer in (layer for layer in report["layers"] if layer["speedup"] > NOTABLE):
        knobs = f"  default  {spelled(layer['default'])}\n  tuned    {spelled(layer['winner'])}"
        print(f"{layer['speedup']:.2f}x: {layer['workload']}\n{knobs}", file=sys.stderr)


def print_recovery(default: Path, words: list[Any], arguments: argparse.Namespace) -> None:
    base = f'format_version = 1\nbase = "{qcompile.load(default, threads=1).level}"\n'
    for title, (l1, l2) in WRONG_CACHES.items():
        with tempfile.TemporaryDirectory() as name:
            profile = (folder := Path(name)) / "wrong.toml"
            profile.write_text(f"{base}l1_bytes = {l1}\nl2_bytes = {l2}\n")
            misled = [*words, "--target", profile]
            library, report = tuned_in(folder, misled, arguments.budget)
            libraries = [default, compiled_in(folder, "wrong.so", *misled), library]
            times = milliseconds(libraries, report["threads"], arguments.rounds)
        right, wrong, tuned = (1 / ms for ms in times)
        lost = wrong < (1 - LEAST_LOSS) * right
        share = f"{(tuned - wrong) / (right - wrong):.0%}" if lost else "nothing was lost"
        print_row(words[0].stem, report["threads"], title, *(f"{ms:.4g}" for ms in times), share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_models(parser)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--threads", type=int, help="(default: the usable cores)")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--wrong-caches", action="store_true")
    arguments = parser.parse_args()

    if arguments.wrong_caches:
        times = "Right profile, ms", "Wrong profile, ms", "Wrong and tuned, ms"
        print_header("Model", "Threads", "Wrong L1, L2", *times, "Recovered")
    else:
        print_header("Model", "Threads", "Default, ms", "Tuned, ms", "Speed-up", "What was kept")
    for model, default in compiled(arguments):
        words = [model, "--target", arguments.target, *options_of(model, arguments)]
        with tempfile.TemporaryDirectory() as folder:
            library = default
            if arguments.threads:
                words.append(f"--threads={arguments.threads}")
                library = compiled_in(Path(folder), "default.so", *words)
            (print_recovery if arguments.wrong_caches else print_gain)(library, words, arguments)


if __name__ == "__main__":
    main()
