"""An earlier revision of qcompile as a peer: its own compiler, and its own Python runtime."""

import importlib.util
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.peers import Arrays
from qcompile.tools.race.peers import Call
from qcompile.tools.race.timing import turn

_REPOSITORY = Path(__file__).parents[1]
_ROUNDS = 21


def gain(now: Call, earlier: Call) -> float:
    """How many times as fast `now` is. Short turns in pairs resolve a percent or two."""
    pairs = ([turn(call, 0.04, 0.002) for call in (earlier, now)] for _ in range(_ROUNDS))
    return statistics.median(before / after for before, after in pairs)


class Revision:
    """A git revision of this repository, which is unpacked and keeps its libraries in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self._folder, self._tree = folder.resolve(), folder.resolve() / "tree"
        if not self._tree.exists():
            command = ["git", "archive", "--end-of-options", name]
            archive = subprocess.run(command, cwd=_REPOSITORY, check=True, stdout=subprocess.PIPE)
            self._tree.mkdir(parents=True)
            subprocess.run(["tar", "-x"], cwd=self._tree, input=archive.stdout, check=True)
        source = self._tree / "qcompile" / "runtime.py"
        spec = importlib.util.spec_from_file_location("earlier_runtime", source)
        assert spec and spec.loader
        self._runtime = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._runtime)

    def call(self, model: Path, options: list[str], feeds: Arrays, threads: int) -> Call:
        library = self._folder / f"{model.name}.so"
        if not library.exists():
            command = [sys.executable, "-m", "qcompile", "compile", model.resolve(), "-o", library]
            own = {**os.environ, "PYTHONPATH": str(self._tree)}
            subprocess.run(
                [*command, *options], cwd=self._tree, env=own, check=True, stdout=subprocess.DEVNULL
            )
        loaded = self._runtime.load(library, threads=threads)
        return lambda: loaded.run(feeds)
