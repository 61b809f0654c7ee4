"""What `tune` tells its user."""

from dataclasses import asdict, dataclass
from typing import Any

from qcompile.schedules.core.knobs import Choice
from qcompile.support.input_sizes import sizes_text
from qcompile.tuning.cores import CoreKind

_LISTED = 20
_NAME_LENGTH = 30


@dataclass(frozen=True)
class TunedLayer:
    """All layers of one workload."""

    tensor: str  # the name of the first layer's result
    workload: str
    count: int
    trials: int  # in this run and in earlier ones
    default_ms: float | None  # of these layers together; None if the model was not timed
    speedup: float  # of one layer, measured outside the model
    default: Choice
    winner: Choice | None  # the choice that is in force

    @property
    def changes(self) -> str:
        if not self.winner or self.winner.template != self.default.template:
            return str(self.winner or "")
        defaults, knobs = self.default.knobs, self.winner.knobs.items()
        return ", ".join(f"{k} {defaults[k]} -> {v}" for k, v in knobs if defaults.get(k, v) != v)


@dataclass(frozen=True)
class ModelTrial:
    """Settings that were proposed for the whole model."""

    title: str
    verdict: str
    speedup: float | None  # over the settings that were in force; None if they were not compared


@dataclass(frozen=True)
class TuningReport:
    records: str
    target: str  # the instruction set level that the device runs
    device: str
    threads: int
    cores: tuple[CoreKind, ...]  # the fastest first; none if sysfs lists none
    sizes: dict[str, int]  # of the run-time dimensions, at which it measured
    trials: int  # in this run
    failures: int
    seconds: float
    default_ms: float | None  # of the whole model; None if the budget had no room to build it
    tuned_ms: float | None
    layers: tuple[TunedLayer, ...]  # the slowest first
    model_trials: tuple[ModelTrial, ...]

    @property
    def speedup(self) -> float | None:
        return self.default_ms / self.tuned_ms if self.default_ms and self.tuned_ms else None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"speedup": self.speedup}

    def __str__(self) -> str:
        failed = f", of which {self.failures} failed" if self.failures else ""
        lines = [
            f"{self.records}: {self.trials} trials in {self.seconds:.0f} s{failed}, for "
            f"{self.target} with --threads {self.threads}, on {self.device}",
            *(f"  {kind}" for kind in self.cores),
            *([f"  measured at {sizes_text(self.sizes)}"] if self.sizes else []),
            *self._table(),
            *self._trial_table(),
        ]
        if self.speedup:
            times = f"{self.default_ms:.4g} ms by default, {self.tuned_ms:.4g} ms tuned"
            lines.append(f"whole model: {times}, {self.speedup:.2f}x")
        else:
            lines.append(
                "whole model: not timed, because the budget had no room to build it; "
                "so this run has put nothing in force. Run it again with a larger --budget."
            )
        return "\n".join(lines)

    def _trial_table(self) -> list[str]:
        width = max((len(trial.title) for trial in self.model_trials), default=0)
        rows = [f"  {'for the whole model':{width}}  speed-up"] if self.model_trials else []
        for trial in self.model_trials:
            gain = f"{trial.speedup:.3f}x" if trial.speedup else ""
            rows.append(f"  {trial.title:{width}}  {gain:>8}  {trial.verdict}")
        return rows

    def _table(self) -> list[str]:
        if not self.layers:
            return ["  no layer of this model has knobs to tune"]
        if not self.speedup and not any(layer.trials for layer in self.layers):
            return ["  the budget had no room to time any layer"]
        rows = [f"  {'layer':{_NAME_LENGTH}}  count  default ms  trials  speed-up  knobs"]
        for layer in self.layers[:_LISTED]:
            name = repr(layer.tensor)[1:-1]
            name = name if len(name) <= _NAME_LENGTH else "..." + name[3 - _NAME_LENGTH :]
            ms = "" if layer.default_ms is None else f"{layer.default_ms:.4f}"
            gain = f"{layer.speedup:.2f}x" if layer.speedup != 1 else ""
            cells = f"{layer.count:5}  {ms:>10}  {layer.trials:6}  {gain:>8}  {layer.changes}"
            rows.append(f"  {name:{_NAME_LENGTH}}  {cells}".rstrip())
        if rest := self.layers[_LISTED:]:
            won = sum(layer.winner is not None for layer in rest)
            rows.append(f"  and {len(rest)} quicker ones, of which {won} gained; --json has all")
        return rows
