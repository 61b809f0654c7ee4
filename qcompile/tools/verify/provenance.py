"""How a library was compiled, as it records, and compiling other graphs in the same way."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from enum import Enum, auto
from itertools import chain
from pathlib import Path
from typing import Any

import tvm

from qcompile import graph
from qcompile.codegen import write_library
from qcompile.frontends import ModelOptions, model_files
from qcompile.graph.bodies import all_bindings
from qcompile.lowering.pipeline import lower_variants
from qcompile.passes.pipeline import optimize
from qcompile.runtime import LoadError, describe
from qcompile.schedules.core.settings import ModelSettings
from qcompile.support.files import fingerprint
from qcompile.support.pixels import FrameFormat
from qcompile.targets import Gpu, Target


class Origin(Enum):
    """Whether a library was compiled from a given model."""

    SAME = auto()
    OTHER = auto()
    # The model's own file is the same, but the library has no digest of its external data.
    UNSURE = auto()


class Provenance:
    def __init__(self, library: Path) -> None:
        self.library, description = library, describe(library)
        try:
            recorded = description["options"]
            known = recorded.keys() & {field.name for field in fields(ModelOptions)}
            self.options = ModelOptions(**{name: recorded[name] for name in known})
            self._schedules, self._source = recorded["schedules"], recorded["source"]
            self.frames = FrameFormat(**recorded["pixels"]) if recorded.get("pixels") else None
            self._levels = {level["name"]: _target(level) for level in description["levels"]}
        except (KeyError, TypeError):
            raise LoadError(
                f"{library}: the library does not say how it was made; compile it again"
            ) from None

    def origin(self, model: Path) -> Origin:
        if not self.is_source(model):
            return Origin.OTHER
        found = fingerprint(*model_files(model))
        if found.keys() - self._source.keys():
            return Origin.UNSURE
        return Origin.SAME if found == self._source else Origin.OTHER

    def is_source(self, path: Path) -> bool:
        """Whether the library was compiled from this file, leaving external data aside."""
        try:
            fits = path.is_file() and path.stat().st_size == self._source["bytes"]
            return fits and fingerprint(path)["sha256"] == self._source["sha256"]
        except OSError:
            return False

    def find_source(self, *folders: Path) -> Path | None:
        return next(filter(self.is_source, (path for each in folders for path in _in(each))), None)

    def lowered(self, module: tvm.IRModule, level: str) -> tvm.IRModule:
        optimized = optimize(module, [], self.options.dequantize)
        stored = dict(self._schedules[level])
        stored["layers"] = stored.pop("tuned")
        settings = ModelSettings.from_data(stored)
        return lower_variants([optimized], self._levels[level], settings, [])[0]

    def write(self, lowered: Sequence[tvm.IRModule], level: str, path: Path) -> Path:
        write_library(lowered, self._levels[level], path)
        return path

    def first_foreign_layer(self, lowered: Sequence[tvm.IRModule]) -> str | None:
        """The first layer with a constant that is nowhere in the library's file."""
        content = self.library.read_bytes()
        for var, value in chain.from_iterable(map(all_bindings, lowered)):
            for array in map(graph.value_of, graph.operands_of(value)):
                if array is not None and array.tobytes() not in content:
                    return str(var.name)
        return None


def _target(level: Mapping[str, Any]) -> Target:
    values: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in level["profile"].items()
    }
    return (Gpu if "sm" in values else Target)(**values)


def _in(folder: Path) -> Iterator[Path]:
    return iter(sorted(folder.iterdir()) if os.access(folder, os.R_OK) else ())
