"""The error that quantization adds to each layer of a float model."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from qcompile.errors import VerifyError
from qcompile.runtime import Port
from qcompile.tools.verify.cuts import Cut, Cuts
from qcompile.tools.verify.differences import Tally, real_values, recoded
from qcompile.tools.verify.references import Arrays
from qcompile.tools.verify.results import LayerError
from qcompile.tools.verify.subject import Subject, ports_of

# What ONNX Runtime's quantizer appends to a tensor's name.
_SUFFIXES = "", "_quantized", "_QuantizeLinear_Output", "_QuantizeLinear_Input"
# Values that are further apart than this are not those of one tensor, in float and quantized.
MOST_RMS = 0.5


class Original:
    """A float model, behind the ports of the quantized one."""

    def __init__(self, floats: Subject, quantized: Subject) -> None:
        self._floats = floats
        self._inputs = self._paired(floats.inputs, quantized.inputs)
        self._outputs = self._paired(floats.outputs, quantized.outputs)
        _, self._session = next(floats.sessions(floats.outputs))

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """Real values, under the names of the quantized model's outputs."""
        results = self._session(self._feeds(inputs))
        return {other.name: real_values(results[own.name], own) for own, other in self._outputs}

    def errors(
        self,
        cuts: Cuts,
        samples: Sequence[Arrays],
        chained: Sequence[Arrays],
        run_cuts: Callable[[Iterator[Arrays]], Iterator[Arrays]],
    ) -> Iterator[LayerError]:
        """`chained` has the layers' own results on `samples`, and `run_cuts` feeds them others."""
        floats = self._floats
        tapped = floats.tapped(floats.computed_tensors())
        ports = {port.name: port for port in ports_of(tapped)[1] if port.dtype.kind == "f"}
        _, session = next(floats.sessions([*ports.values()]))
        known = (session(feeds) | feeds for feeds in map(self._feeds, samples))
        first = next(known)
        twins = {cut: twin for cut in cuts.layers if (twin := _twin(cut, chained[0], first))}
        expected = [{cut: each[twin] for cut, twin in twins.items()} for each in (first, *known)]
        fed = ({c.port.name: _as_port(x, c.port) for c, x in each.items()} for each in expected)
        tallies = {cut: (Tally("", None), Tally("", None)) for cut in twins}
        for *results, values in zip(run_cuts(fed), chained, expected):
            for cut, value in values.items():
                for tally, found in zip(tallies[cut], results):
                    tally.add(real_values(found[cut.port.name], cut.port), value.astype(float))
        for cut, (alone, whole) in tallies.items():
            added = 0 if cut.only_moves else alone.result().rms
            yield LayerError(cut.port.name, twins[cut], cut.op, added, whole.result().rms)

    def _feeds(self, inputs: Arrays) -> dict[str, np.ndarray]:
        return {own.name: recoded(inputs[other.name], other, own) for own, other in self._inputs}

    def _paired(self, own: Sequence[Port], others: Sequence[Port]) -> list[tuple[Port, Port]]:
        """By name if they have the same ones, or else in order."""
        named = {port.alias or port.name: port for port in others}
        if named.keys() == {port.alias or port.name for port in own}:
            others = [named[port.alias or port.name] for port in own]
        shapes = [[list(port.shape) for port in ports] for ports in (own, others)]
        if shapes[0] != shapes[1]:
            raise VerifyError(
                f"{self._floats.path} is not the float form of the library's model: "
                f"it has tensors of the shapes {shapes[0]} in place of {shapes[1]}"
            )
        return list(zip(own, others))


def _as_port(values: np.ndarray, port: Port) -> np.ndarray:
    return recoded(values, Port(port.name, values.shape, values.dtype), port)


def _twin(cut: Cut, results: Arrays, floats: Mapping[str, np.ndarray]) -> str | None:
    """The tensor of the float model that a layer's result stands for."""
    port = cut.port
    if port.dtype.kind != "f" and port.scale is None:
        return None
    alike = [name for name, x in floats.items() if x.shape == port.shape and x.dtype.kind == "f"]
    named = [name for suffix in _SUFFIXES if (name := port.name.removesuffix(suffix)) in alike]
    if named:
        return named[0]
    every = max(1, results[port.name].size // 4096) | 1
    own = real_values(results[port.name].ravel()[::every], port)
    distances = {name: np.linalg.norm(floats[name].ravel()[::every] - own) for name in alike}
    nearest = min(distances, key=distances.__getitem__, default=None)
    return nearest if nearest and distances[nearest] <= MOST_RMS * np.linalg.norm(own) else None
