"""Compiles each model for the device, and times it there in turns with its own runtime."""

import logging
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qcompile import compiler, frontends
from qcompile.devices import CallStream, Device, Local, open_device
from qcompile.devices.hardware import PROBE, read_hardware
from qcompile.devices.streams import inputs_at
from qcompile.errors import DeviceError, InputError
from qcompile.reporting.progress import progress
from qcompile.runtime import thread_count
from qcompile.support.files import private_folder
from qcompile.support.input_sizes import InputSizes, Sizes, read_input_sizes
from qcompile.targets import find_target
from qcompile.tools.chosen_sizes import chosen_sizes
from qcompile.tools.race.device_python import BoardScriptError, DevicePython
from qcompile.tools.race.peers import LITERT, ONNX_RUNTIME
from qcompile.tools.race.results import RaceRow, RaceTable
from qcompile.tools.race.timing import TURN_SECONDS

ROUNDS = 7

# With these options the library is not the model that a peer would run.
_EDITS = "inputs", "outputs", "states", "consts", "signature", "dequantize", "pixels"
_PACKAGES = {ONNX_RUNTIME: "onnxruntime", LITERT: "ai-edge-litert"}

_log = logging.getLogger("qcompile")
_FilePath = str | os.PathLike[str]


def race(
    models: _FilePath | Sequence[_FilePath],
    *,
    device: str = "local",
    target: _FilePath | None = None,
    platform: str | None = None,
    threads: Sequence[int] = (),
    python: str | None = None,
    records: _FilePath | None = None,
    at: Mapping[str, int] | None = None,
    **model_options: Any,
) -> RaceTable:
    """Races each model on `device`, which is "local" or "ssh://...", and installs nothing there.

    Without a `target`, it and the `platform` are chosen for the device. `threads` has the counts to
    race at, by default one and all usable cores. `python` is the device's interpreter that has ONNX
    Runtime or LiteRT; without them, only qcompile is timed. `at` gives run-time dimensions their
    sizes. The other options are those of `compile`.
    """
    paths = [Path(x) for x in ([models] if isinstance(models, str | os.PathLike) else models)]
    counts: Sequence[int | None] = [*map(thread_count, threads)] if threads else (1, None)
    sources = [frontends.model_files(path) for path in paths]
    edited = any(model_options.get(name) for name in _EDITS)
    tuned = False
    with open_device(device) as where, closing(where.shell()) as shell, private_folder() as folder:
        hardware = read_hardware(shell.run(PROBE)[1])
        if target is None:
            target, platform = hardware.best_target(), platform or hardware.platform
        default = sys.executable if isinstance(where, Local) else "python3"
        interpreter = DevicePython(shell, python or default)
        if python and not interpreter.exists:
            raise DeviceError(f"{device}: {python!r} is no Python 3 that runs there")
        racer, rows = _Racer(where, interpreter, counts), list[RaceRow]()
        for number, files in enumerate(progress("racing", sources)):
            library = folder / f"{number}.so"
            options: dict[str, Any] = {"target": target, "platform": platform, "records": records}
            options |= {"threads": threads[0] if len(threads) == 1 else None, **model_options}
            use = compiler.compile(files[0], library, **options).records
            if use and (use.used or use.whole_model):
                tuned = True
            elif use:
                _log.warning("%s is raced untuned: the records are %s", files[0], use)
            variants = read_input_sizes(library)
            try:
                for index, sizes in chosen_sizes(variants, {}, at or {}).items():
                    rows += racer.rows(files, library, variants[index], sizes, edited)
            except ValueError as error:
                raise InputError(f"{files[0]}: {error}") from None
    name = find_target(target).name
    return RaceTable(hardware, version("qcompile"), racer.python_version, name, tuned, (*rows,))


class _NoPeerError(Exception):
    """The message goes into the table."""


class _Racer:
    def __init__(self, device: Device, python: DevicePython, counts: Sequence[int | None]) -> None:
        self._device, self._python, self._counts = device, python, counts
        self._version_of = cache(self._find)
        self.python_version = ""

    def rows(
        self, sources: list[Path], library: Path, variant: InputSizes, sizes: Sizes, edited: bool
    ) -> list[RaceRow]:
        row = partial(RaceRow, sources[0].name, (*(x.shape for x in variant.ports_at(sizes)),))
        try:
            if edited:
                raise _NoPeerError("none, since options changed the model")
            rows = [row(*each) for each in self._raced(sources, library, variant, sizes)]
        except _NoPeerError as reason:
            rows = [row(n, ms, str(reason)) for n, ms in self._alone(library, variant, sizes)]
        return [*{each.threads: each for each in rows}.values()]  # a board may have one core

    def _raced(
        self, sources: list[Path], library: Path, variant: InputSizes, sizes: Sizes
    ) -> Iterator[tuple[Any, ...]]:
        runtime = _runtime_of(sources[0])
        if (found := self._version_of(runtime)) is None:
            raise _NoPeerError(f"no {runtime} found")
        peer, feeds = f"{runtime} {found}".strip(), inputs_at(variant, sizes)
        self._python.put_race(library, sources, feeds)
        for count in self._counts:
            try:
                request = runtime, sources[0].name, [*feeds], count, ROUNDS
                threads, ours, theirs, difference = self._python.ask("race", *request)
            except BoardScriptError as error:
                _log.warning("cannot race %s against %s: %s", sources[0], peer, error)
                raise _NoPeerError(f"{peer} could not be raced") from None
            yield threads, 1000 * ours, peer, 1000 * theirs, difference

    def _alone(
        self, library: Path, variant: InputSizes, sizes: Sizes
    ) -> Iterator[tuple[int, float]]:
        """As `bench` times it, which needs no Python on the device."""
        for count in self._counts:
            model = self._device.load(library, count)
            stream = CallStream(model, variant, sizes)
            stream.run()
            turns = [statistics.median(stream.time(TURN_SECONDS, 1)) for _ in range(ROUNDS)]
            yield model.threads, 1000 * float(statistics.median(turns))

    def _find(self, runtime: str) -> str | None:
        """The runtime's version. Says what to do if there is none."""
        problem = "the device has no python3"
        try:
            if self._python.exists:
                if versions := self._python.ask("versions", runtime):
                    self.python_version = versions[0]
                    return str(versions[1])
                problem = f"the device's Python has no {_PACKAGES[runtime]}"
        except BoardScriptError as error:
            problem = f"the device's Python cannot import {runtime} ({error})"
        _log.warning("%s, so only qcompile is timed; --python names another interpreter", problem)
        return None


def _runtime_of(model: Path) -> str:
    frontend = frontends.parse_model(model)
    if isinstance(frontend, frontends.onnx.OnnxFrontend):
        return ONNX_RUNTIME
    if isinstance(frontend, frontends.tflite.TfliteFrontend):
        return LITERT
    raise _NoPeerError("none for a GraphDef")
