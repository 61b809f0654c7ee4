"""Runs in the device's own Python, where both runtimes are called alike. Prints a line of JSON.

Its argument is a request in JSON. The files of a race are in the folder `race`, beside the package.
"""

import json
import platform
import sys
from functools import partial
from pathlib import Path
from typing import Any

ANSWER = "qcompile answers: "


def versions(runtime: str) -> Any:
    """Of Python and the runtime, or None if that is not installed."""
    try:
        from qcompile.tools.race.peers import package_of

        package = package_of(runtime)
    except ModuleNotFoundError:
        return None
    former = " (tflite_runtime)" * (package.__name__ == "tflite_runtime")
    return platform.python_version(), getattr(package, "__version__", "") + former


def race(runtime: str, model: str, names: list[str], threads: Any, rounds: int) -> Any:
    """The number of threads, both times in seconds, and the difference of the outputs."""
    import numpy as np

    from qcompile.runtime import load
    from qcompile.tools.race.peers import OWN_RUNTIMES, difference
    from qcompile.tools.race.timing import take_turns

    folder = Path(__file__).parents[3] / "race"
    feeds = {name: np.load(folder / f"{n}.npy") for n, name in enumerate(names)}
    library = load(folder / "library.so", threads)
    ours = partial(library.run, feeds)
    peer = OWN_RUNTIMES[runtime](folder / "model" / model, feeds, library.threads)
    gap = difference(ours(), peer())
    return library.threads, *take_turns([ours, peer], rounds), gap


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    answer = versions(*arguments) if function == "versions" else race(*arguments)
    print(f"\n{ANSWER}{json.dumps(answer)}")
