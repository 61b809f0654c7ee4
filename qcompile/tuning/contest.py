"""Several lowered modules as the variants of one library, so that they can take turns cheaply."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from qcompile.codegen import write_library
from qcompile.devices import Device, random_inputs
from qcompile.graph import SIGNATURE, Port, signature_of
from qcompile.layers import read_layers
from qcompile.targets import Profile

_NUMBER = "qcompile.entrant"


def write_contest(entrants: Sequence[tvm.IRModule], target: Profile, path: Path) -> None:
    """They share their equal constants and kernels. All must have as many inputs and outputs."""
    write_library([_numbered(*each) for each in enumerate(entrants)], target, path, name="contest")


def _numbered(number: int, module: tvm.IRModule) -> tvm.IRModule:
    """A call picks a variant by its shapes, so each gets an idle input of a length of its own."""
    main, signature = module["main"], signature_of(module)
    idle = relax.Var(_NUMBER, relax.TensorType([number + 1], "uint8"))
    signature = replace(signature, inputs=(Port(_NUMBER), *signature.inputs))
    main = relax.Function([idle, *main.params], main.body, main.ret_ty, attrs=main.attrs)
    entry = main.with_attr(SIGNATURE, json.dumps(asdict(signature)))
    kernels = {symbol: f for symbol, f in module.functions_items() if symbol.name_hint != "main"}
    return tvm.IRModule({**kernels, "main": entry})


class Contest:
    """Such a library on a device. Entrants are known by their numbers."""

    def __init__(self, device: Device, path: Path, threads: int) -> None:
        self._model = device.load(path, threads)
        self._inputs = [
            random_inputs([idle]) | random_inputs(own) for (idle, *own), _ in self._model.variants
        ]
        self.layers = read_layers(path)[self._model.level]

    def outputs(self, entrant: int) -> list[bytes]:
        return [array.tobytes() for array in self._model.run(self._inputs[entrant]).values()]

    def time_call(self, entrant: int, seconds: float) -> float:
        """The median of a turn that lasts `seconds`, or one call."""
        return float(np.median(self._model.time(self._inputs[entrant], seconds, 1)))

    def time_layers(self, entrant: int, seconds: float) -> np.ndarray:
        """Likewise, for each of `layers[entrant]`."""
        steps = self._model.time_steps(self._inputs[entrant], seconds, 1)
        ends = np.cumsum([0, *(layer.steps for layer in self.layers[entrant])])
        elapsed = np.pad(steps, ((0, 0), (1, 0))).cumsum(axis=1)
        return np.median(np.diff(elapsed[:, ends]), axis=0)
