"""The file of tuning records, whose format docs/tuning.md has.

A line of JSON holds one measurement of a layer, or all that is decided for one model.
Lines are only ever appended, and are read as untrusted text.
"""

import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from qcompile.errors import CompileError
from qcompile.runtime import MOST_THREADS
from qcompile.schedules.core.knobs import Choice, Choices
from qcompile.schedules.core.settings import ModelSettings
from qcompile.support.cache import key_of
from qcompile.targets import Target

FORMAT_VERSION = 2

_START = b'{"format_version"'
# A file whose end is torn shares a line with the one that is concatenated to it.
_BEFORE_START = re.compile(b"(?=%b)" % re.escape(_START))
_log = logging.getLogger("qcompile")


class Outcome(StrEnum):
    MEASURED = "measured"
    FAILED = "failed"  # did not build, finish, or give the default's bits
    FASTER = "faster"  # when re-measured beside the default and the previous winner; not in force
    WON = "won"  # faster in a whole model too
    LOST = "lost"
    WITHDRAWN = "withdrawn"  # a win that was overtaken, or that did not hold in the whole model


@dataclass(frozen=True)
class Record:
    workload: str
    default_template: str
    target: str
    threads: int
    outcome: Outcome
    choice: Choice
    seconds: float | None = None
    # The default's time, measured alternately with this choice.
    default_seconds: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        """Its time as a share of the default's."""
        assert self.seconds and self.default_seconds
        return self.seconds / self.default_seconds

    def as_line(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION} | vars(self) | vars(self.choice)
        stored = {k: v for k, v in fields.items() if k != "choice" and v not in (None, "")}
        return json.dumps(stored).encode() + b"\n"


@dataclass(frozen=True)
class ModelRecord:
    """All that is in force for one model. It is one line, so a killed run leaves all or nothing."""

    model: str  # see `model_key`
    target: str
    threads: int
    settings: ModelSettings
    seconds: float
    default_seconds: float

    def as_line(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION} | vars(self)
        return json.dumps(fields | {"settings": self.settings.as_data()}).encode() + b"\n"


AnyRecord = Record | ModelRecord


def model_key(source: Mapping[str, object], options: Mapping[str, object], target: Target) -> str:
    """Identifies a model's files, the options that they are read with, and the profile's values."""
    profile = {k: v for k, v in vars(target).items() if k not in ("description", "platform")}
    return key_of(json.dumps([source, options, profile], sort_keys=True))[:32]


def read_records(path: str | os.PathLike[str]) -> list[AnyRecord]:
    """The records in the file's order. Logs a warning about the lines that it skips."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise CompileError(f"{path}: not a file of tuning records")
        lines = Path(path).read_bytes().splitlines()
    except OSError as error:
        raise CompileError(f"{path}: {error.strerror}") from None
    records, damaged, newer = [], [], []
    for number, line in enumerate(lines, 1):
        for text in filter(bytes.strip, _BEFORE_START.split(line)):
            try:
                if (stored := json.loads(text))["format_version"] > FORMAT_VERSION:
                    newer.append(number)
                else:
                    records.append(_parse(stored))
            except (KeyError, RecursionError, TypeError, ValueError):
                damaged.append(number)
    if damaged and not (records or newer or _START.startswith(lines[0][: len(_START)])):
        raise CompileError(f"{path}: not a file of tuning records")
    for numbers, cause in (damaged, "torn or damaged"), (newer, "written by a newer qcompile"):
        if numbers:
            others = f" and {len(numbers) - 1} more" if numbers[1:] else ""
            _log.warning("%s: skipped line %d%s, as %s", path, numbers[0], others, cause)
    return records


def append_record(path: str | os.PathLike[str], record: AnyRecord) -> None:
    """Appends in one write, so that several runs can share a file. Ends a torn line first."""
    try:
        with Path(path).open("a+b", buffering=0) as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * bool(torn) + record.as_line())
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None


def standing_wins(
    records: Iterable[Record], outcomes: Collection[Outcome] = (Outcome.WON,)
) -> list[Record]:
    """The wins that no later line has overturned, the largest first."""
    verdicts = {
        (
            record.workload,
            record.default_template,
            record.target,
            record.threads,
            record.choice,
        ): record
        for record in records
        if record.outcome != Outcome.MEASURED
    }
    wins = (record for record in verdicts.values() if record.outcome in outcomes)
    return sorted(wins, key=lambda record: record.ratio)


def layer_records(records: Iterable[AnyRecord], target: str, threads: int) -> list[Record]:
    own = (record for record in records if (record.target, record.threads) == (target, threads))
    return [record for record in own if isinstance(record, Record)]


def choices_for(records: Iterable[AnyRecord], target: str, threads: int) -> Choices:
    """The winner of each workload that has one."""
    choices: dict[str, dict[str, Choice]] = {}
    for win in standing_wins(layer_records(records, target, threads)):
        choices.setdefault(win.workload, {}).setdefault(win.default_template, win.choice)
    return choices


def model_record(records: Sequence[AnyRecord], model: str, threads: int) -> ModelRecord | None:
    """The last record of a model and a thread count."""
    models = (record for record in reversed(records) if isinstance(record, ModelRecord))
    return next((each for each in models if (each.model, each.threads) == (model, threads)), None)


def latest_threads(records: Sequence[AnyRecord], target: str) -> int | None:
    """The thread count of the last run for a target."""
    return next((record.threads for record in reversed(records) if record.target == target), None)


def _parse(stored: Any) -> AnyRecord:
    """Raises `KeyError`, `TypeError` or `ValueError` unless it is a whole record."""

    def field(name: str, *types: type, optional: bool = False) -> Any:
        if optional and stored.get(name) is None:
            return None
        if type(stored[name]) not in types:
            raise TypeError(name)
        return stored[name]

    untimed = stored.get("outcome") in (Outcome.FAILED, Outcome.WITHDRAWN) and "model" not in stored
    times = [field(name, int, float, optional=untimed) for name in ("seconds", "default_seconds")]
    if (
        field("format_version", int) < 1
        or not 1 <= field("threads", int) <= MOST_THREADS
        or not all(time is None or 1e-12 < time < 1e12 for time in times)
    ):
        raise ValueError
    run = field("target", str), stored["threads"]
    if "model" in stored:
        settings = ModelSettings.from_data(stored["settings"])
        return ModelRecord(field("model", str), *run, settings, times[0], times[1])
    choice, note = Choice(stored["template"], stored["knobs"]), field("note", str, optional=True)
    if not choice.is_well_formed:
        raise TypeError
    key = field("workload", str), field("default_template", str, optional=True) or choice.template
    return Record(*key, *run, Outcome(stored["outcome"]), choice, times[0], times[1], note or "")
