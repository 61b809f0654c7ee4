"""Target profiles: what the schedules and the linker know about a chip, one TOML file each."""

import platform
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from qcompile.errors import CompileError

FORMAT_VERSION = 1

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    triple: str
    llvm_cpu: str
    llvm_features: tuple[str, ...]
    requires: tuple[str, ...]  # CPU features, spelled as in /proc/cpuinfo; checked at load
    instructions: tuple[str, ...]  # dot products that the schedules may use, best first
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int

    @property
    def llvm(self) -> dict[str, object]:
        """The arguments of `tvm.target.Target`."""
        features = list(self.llvm_features)
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.llvm_cpu, "mattr": features}


def builtin_targets() -> list[Target]:
    return [_read(path) for path in sorted(_FOLDER.glob("*.toml"))]


def host_features() -> frozenset[str]:
    """This machine's CPU features; none where there is no /proc/cpuinfo."""
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def runs_here(target: Target) -> bool:
    return target.triple.startswith(platform.machine()) and host_features() >= set(target.requires)


def find_target(name: str) -> Target:
    """The built-in target of that name; "host" is the best one that this machine runs."""
    targets = {target.name: target for target in builtin_targets()}
    if name in targets:
        return targets[name]
    if name != "host":
        nearest = get_close_matches(name, ["host", *targets], n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "`qcompile targets` lists them"
        raise CompileError(f"no target is named {name!r}; {hint}")
    runnable = [target for target in targets.values() if runs_here(target)]
    if not runnable:
        raise CompileError(
            "no target runs on this machine; name one of `qcompile targets` with --target"
        )
    return max(runnable, key=lambda target: len(target.requires))


def _read(path: Path) -> Target:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    if fields.pop("format_version") > FORMAT_VERSION:
        raise CompileError(f"{path}: this profile needs a newer qcompile")
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    return Target(name=path.stem, **fields)
