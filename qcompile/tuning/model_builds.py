"""Builds the whole model as `compile` would, and estimates how long that takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from qcompile.codegen import write_library
from qcompile.codegen.library import build_threads
from qcompile.codegen.plan.steps import Routine
from qcompile.lowering.pipeline import lower_variants, with_settings
from qcompile.schedules.core.settings import ModelSettings
from qcompile.support.cache import kept_in, root_folder
from qcompile.targets import Target
from qcompile.tuning.candidate_library import write_candidate_library
from qcompile.tuning.clock import Clock

# Rough costs, as multiples of the time that scheduling the model takes.
_BUILDING_KERNELS = 8  # all of them, on one core
_PLANNING = 0.2  # one set of settings
_LINKING = 0.4
_MOST_USEFUL_CORES = 4  # part of a kernel's build holds the GIL
_LOWERINGS_KEPT = 4  # each may hold reordered copies of the weights


@dataclass(frozen=True)
class ModelBuild:
    settings: ModelSettings
    path: Path
    routines: Sequence[Routine]  # by variant


class ModelBuilds:
    def __init__(
        self, graphs: Sequence[tvm.IRModule], target: Target, clock: Clock, folder: Path
    ) -> None:
        self._graphs, self._target, self._clock, self._folder = graphs, target, clock, folder
        self._lowerings: list[tuple[ModelSettings, list[tvm.IRModule]]] = []  # the latest last
        self._built: set[int] = set()  # the hashes of the kernels that are in the cache
        self._libraries = 0
        self._scheduling_seconds = 0.0

    def library(self, settings: ModelSettings) -> ModelBuild:
        """The library that `compile` gives with these settings. The caller removes the file."""
        self._libraries += 1
        # Each has the same name, so that equal code gives equal files.
        path, routines = self._folder / str(self._libraries) / "model.so", list[Routine]()
        path.parent.mkdir()
        modules = self._lowered(settings)
        with kept_in(self._cache()):
            write_library(modules, self._target, path, routines=routines)
        self._built |= _kernel_hashes(modules)
        return ModelBuild(settings, path, routines)

    def joint_library(self, candidates: Sequence[ModelSettings]) -> list[ModelBuild]:
        """One library with the variants of all candidates in turn, which replaces the last such."""
        path, routines = self._folder / "candidates.so", list[Routine]()
        modules = [module for settings in candidates for module in self._lowered(settings)]
        with kept_in(self._cache()):
            write_candidate_library(modules, self._target, path, routines)
        self._built |= _kernel_hashes(modules)
        count = len(self._graphs)
        return [
            ModelBuild(settings, path, routines[n * count : (n + 1) * count])
            for n, settings in enumerate(candidates)
        ]

    def seconds_for(self, candidates: Sequence[ModelSettings]) -> float:
        """Estimates the time for a library of these. It schedules them, to count new kernels."""
        kernels = [_kernel_hashes(self._lowered(settings)) for settings in candidates]
        new = len(set[int]().union(*kernels) - self._built) / max(1, len(kernels[0]))
        return self.seconds_at(len(candidates), new)

    def seconds_at(self, plans: int, new_kernels: float = 0, schedulings: int = 0) -> float:
        """Estimates the time for a library. `new_kernels` is a share of the model's kernels."""
        cores = min(build_threads(), _MOST_USEFUL_CORES)
        cost = schedulings + _LINKING + plans * _PLANNING + new_kernels * _BUILDING_KERNELS / cores
        return cost * self._scheduling_seconds

    def _lowered(self, settings: ModelSettings) -> list[tvm.IRModule]:
        """Settings that differ only in the plan share one scheduling."""
        key = replace(settings, depth_first={}, step_threads={})
        modules = next((each for known, each in self._lowerings if known == key), None)
        if modules is None:
            start = self._clock.elapsed
            modules = lower_variants(self._graphs, self._target, key, [])
            self._scheduling_seconds = self._clock.elapsed - start
        others = [pair for pair in self._lowerings if pair[0] != key]
        self._lowerings = [*others, (key, modules)][-_LOWERINGS_KEPT:]
        return [with_settings(module, settings) for module in modules]

    def _cache(self) -> Path:
        """The user's kernel cache, since a `compile` before or after needs the same kernels."""
        return root_folder() or self._folder / "cache"


def _kernel_hashes(modules: Sequence[tvm.IRModule]) -> set[int]:
    functions = (each for module in modules for each in module.functions.values())
    kernels = (each for each in functions if isinstance(each, tirx.PrimFunc))
    return {tvm_ffi.structural_hash(each.without_attr("global_symbol")) for each in kernels}
