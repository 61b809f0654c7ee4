"""A library whose variants are the candidates to compare.

One library costs one link and one load, and its candidates can be timed alternately in one process.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from qcompile.codegen import write_library
from qcompile.codegen.plan.steps import Routine
from qcompile.devices import CallStream, Device
from qcompile.graph import SIGNATURE, GraphPort, signature_of
from qcompile.layers import read_layers
from qcompile.support.input_sizes import Sizes, read_input_sizes
from qcompile.targets import Profile

_SELECTOR = "qcompile.candidate"


def write_candidate_library(
    candidates: Sequence[tvm.IRModule],
    target: Profile,
    path: Path,
    routines: list[Routine] | None = None,
) -> None:
    """All candidates must have as many inputs and outputs. Equal kernels are stored once."""
    variants = [_with_selector(module, number) for number, module in enumerate(candidates)]
    write_library(variants, target, path, name="candidates", routines=routines)


def _with_selector(module: tvm.IRModule, number: int) -> tvm.IRModule:
    """Adds an unused input whose length is unique, since a call picks its variant by shapes."""
    main, signature = module["main"], signature_of(module)
    selector = relax.Var(_SELECTOR, relax.TensorType([number + 1], "uint8"))
    signature = replace(signature, inputs=(GraphPort(_SELECTOR), *signature.inputs))
    main = relax.Function([selector, *main.params], main.body, main.ret_ty, attrs=main.attrs)
    entry = main.with_attr(SIGNATURE, signature.encoded())
    kernels = {symbol: f for symbol, f in module.functions_items() if symbol.name_hint != "main"}
    return tvm.IRModule({**kernels, "main": entry})


class CandidateLibrary:
    """The library, loaded on a device. A candidate is known by its index in the library."""

    def __init__(self, device: Device, path: Path, threads: int, sizes: Sequence[Sizes]) -> None:
        """`sizes` has the run-time sizes of the first candidates, and repeats for the others."""
        self._model = device.load(path, threads)
        self._streams = [
            CallStream(self._model, *pair) for pair in zip(read_input_sizes(path), cycle(sizes))
        ]
        self.layers = read_layers(path)[self._model.level]

    def outputs(self, candidate: int) -> list[bytes]:
        return [array.tobytes() for array in self._streams[candidate].run().values()]

    def time_call(self, candidate: int, seconds: float) -> float:
        """The time of a call, from calls that last `seconds` in all, or from one.

        It is their lower quartile, since other processes only ever make a call slower.
        """
        return float(np.quantile(self._streams[candidate].time(seconds, 1), 0.25, method="lower"))

    def time_steps(self, candidate: int, seconds: float) -> np.ndarray:
        """The median time of each step, over calls that last `seconds` in all, or over one."""
        return np.asarray(np.median(self._streams[candidate].time_steps(seconds, 1), axis=0))

    def time_layers(self, candidate: int, seconds: float) -> np.ndarray:
        """As `time_steps`, but for each of `layers[candidate]`."""
        steps = self._streams[candidate].time_steps(seconds, 1)
        ends = np.cumsum([0, *(layer.steps for layer in self.layers[candidate])])
        elapsed = np.pad(steps, ((0, 0), (1, 0))).cumsum(axis=1)
        return np.median(np.diff(elapsed[:, ends]), axis=0)
