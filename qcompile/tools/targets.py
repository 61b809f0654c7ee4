"""`list_targets`: the built-in targets, and which of them this machine runs."""

from dataclasses import dataclass

from qcompile.targets import builtin_targets, find_target, runs_here


@dataclass(frozen=True)
class TargetFacts:
    name: str
    description: str
    triple: str
    levels: tuple[str, ...]
    requires: tuple[str, ...]  # CPU features
    runs_here: bool
    host: bool  # whether the target "host" means this one


def list_targets() -> list[TargetFacts]:
    targets = builtin_targets()
    host = find_target("host") if any(map(runs_here, targets)) else None
    return [
        TargetFacts(
            target.name,
            target.description,
            target.triple,
            tuple(level.name for level in target.levels),
            target.requires,
            runs_here(target),
            target == host,
        )
        for target in targets
    ]
