"""A Python on the device, to which `board.py` and a race's files are copied for the time being."""

import json
import os
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.devices.shell import READY, DeviceShell
from qcompile.tools.race.board import ANSWER

_PACKAGES = "", "tools/", "tools/race/"
_MODULES = "runtime", "tools/runtimes", "tools/race/board", "tools/race/peers", "tools/race/timing"
_CHUNK_BYTES = 2**20

# Reads a line that lists files and their sizes, and then their bytes.
_RECEIVER = f"""\
import json, os, sys
print({READY!r}, flush=True)
for name, size in json.loads(sys.stdin.buffer.readline().decode()):
    path = os.path.join(sys.argv[1], name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        while size:
            size -= file.write(sys.stdin.buffer.read(min(size, {_CHUNK_BYTES})) or sys.exit(1))
print({READY!r})
"""
_BOARD = (
    "import runpy, sys; sys.path[0] = sys.argv.pop(); "
    "runpy.run_module('qcompile.tools.race.board', run_name='__main__')"
)


class BoardScriptError(Exception):
    """The message is the last line that the script printed."""


class DevicePython:
    def __init__(self, shell: DeviceShell, program: str) -> None:
        self._shell, self._has_package = shell, False
        home = "~/" * program.startswith("~/")
        # -B keeps it from writing bytecode beside the packages that it imports.
        self._command = f"{home}{shlex.quote(program.removeprefix(home))} -B -c"

    @cached_property
    def exists(self) -> bool:
        return not self._shell.run(f"{self._command} 'import sys; sys.stdin.buffer'")[0]

    def put_race(self, library: Path, sources: list[Path], feeds: Mapping[str, np.ndarray]) -> None:
        """Replaces the last race's files. `sources` are the model's, its own first."""
        contents: dict[str, Path | bytes] = {"race/library.so": library}
        contents |= {f"race/model/{os.path.relpath(x, sources[0].parent)}": x for x in sources}
        for number, array in enumerate(feeds.values()):
            np.save(stored := BytesIO(), array)
            contents[f"race/{number}.npy"] = stored.getvalue()
        self._shell.run('rm -rf "$folder/race"')
        self._put(contents)

    def ask(self, *request: object) -> Any:
        """Calls a function of `board.py`, in a process of its own, since a runtime may crash."""
        if not self._has_package:
            sources = {f"{x}.py": (files("qcompile") / f"{x}.py").read_bytes() for x in _MODULES}
            sources |= {f"{package}__init__.py": b"" for package in _PACKAGES}
            self._put({f"qcompile/{name}": source for name, source in sources.items()})
            self._has_package = True
        words = shlex.join([_BOARD, json.dumps(request)])
        status, printed = self._shell.run(f'{self._command} {words} "$folder"')
        if answer := re.search(f"^{ANSWER}(.*)", printed, re.MULTILINE):
            return json.loads(answer[1])
        last_line = textwrap.shorten(printed.strip().rpartition("\n")[2], 200)
        raise BoardScriptError(f"{last_line} (exit status {status})".strip())

    def _put(self, contents: Mapping[str, Path | bytes]) -> None:
        self._shell.feed(f'{self._command} {shlex.quote(_RECEIVER)} "$folder"', _parts(contents))


def _parts(contents: Mapping[str, Path | bytes]) -> Iterator[bytes]:
    sizes = [len(x) if isinstance(x, bytes) else x.stat().st_size for x in contents.values()]
    yield f"{json.dumps([*zip(contents, sizes, strict=True)])}\n".encode()
    for content, size in zip(contents.values(), sizes, strict=True):
        with BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            # A byte beyond the stated size would reach the shell.
            for start in range(0, size, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, size - start))
