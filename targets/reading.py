"""Reads a profile's file, and checks all that can be checked without LLVM."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from itertools import combinations
from pathlib import Path
from typing import Any, get_origin

from qcompile.errors import CompileError
from qcompile.targets.features import FEATURES
from qcompile.targets.platforms import DEFAULT_PLATFORM, PLATFORMS
from qcompile.targets.profile import Family, Gpu, Profile, Target

FORMAT_VERSION = 1
CACHE_BYTES = 2**12, 2**30  # the least and the most

BUILTIN = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}

_GPU_KEYS = {f.name: get_origin(f.type) or f.type for f in fields(Gpu) if f.name != "name"}
_TARGET_KEYS = {f.name: _GPU_KEYS[f.name] for f in fields(Target) if f.name != "name"}
_SMS = "75", "80", "86", "87", "89", "90"  # those with int8 tensor cores that NVRTC knows
_FAMILY_KEYS = {"description": str, "levels": tuple, "platform": str}
_KINDS = {str: "a string", int: "a whole number", tuple: "a list of strings"}
_RANGES = {"vector_registers": (8, 32), "l1_bytes": CACHE_BYTES, "l2_bytes": CACHE_BYTES}


class _MistakeError(Exception):
    pass


def read_profile(
    path: Path, readers: tuple[Path, ...] = (), read: list[Path] | None = None
) -> Profile:
    """Reads a profile. `readers` are the profiles that led to it; each file is added to `read`."""
    read = [] if read is None else read
    read.append(path)
    try:
        if path.exists() and not path.is_file():
            raise _MistakeError("not a regular file")
        if path.resolve() in readers:
            raise _MistakeError("the profile refers to itself")
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _profile(given, path, (*readers, path.resolve()), read)
    except OSError as error:
        raise CompileError(f"{path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise CompileError(f"{path}: not a TOML file: {error}") from None
    except _MistakeError as error:
        raise CompileError(f"{path}: {error}") from None


def on_platform(profile: Profile, platform: str) -> Profile:
    """The profile with `platform` in place of its own."""
    try:
        levels = tuple(_on_platform(level, platform) for level in profile.levels)
    except _MistakeError as error:
        raise CompileError(str(error)) from None
    return replace(profile, levels=levels) if isinstance(profile, Family) else levels[0]


def _on_platform(target: Target, platform: str) -> Target:
    _expect_among(platform, PLATFORMS, "platform")
    if isinstance(target, Gpu) and platform != "glibc":
        raise _MistakeError(f"{target.name} is a GPU, whose driver needs glibc and not {platform}")
    return replace(target, platform=platform)


def is_path(name: str) -> bool:
    return name.endswith(".toml") or "/" in name


def suggestion(word: str, choices: Collection[str], otherwise: str = "") -> str:
    if nearest := get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]}?"
    return otherwise or f"expected one of {', '.join(choices)}"


def _profile(
    given: dict[str, Any], path: Path, readers: tuple[Path, ...], read: list[Path]
) -> Profile:
    def other(name: str) -> Target:
        if not is_path(name):
            _expect_among(name, sorted(BUILTIN), "target")
        profile = read_profile(
            path.parent / name if is_path(name) else BUILTIN[name], readers, read
        )
        if isinstance(profile, Family):
            names = ", ".join(level.name for level in profile.levels)
            raise _MistakeError(f"{name} has several levels; name one of {names}")
        return profile

    version = given.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise _MistakeError("this profile needs a newer qcompile")
    if version != FORMAT_VERSION:
        raise _MistakeError(f"a profile starts with format_version = {FORMAT_VERSION}")

    own: dict[str, Any] = {"name": path.stem, "description": ""}
    if "levels" in given:
        values = own | _typed(given, _FAMILY_KEYS)
        values["levels"] = tuple(map(other, values["levels"]))
        if (platform := values.pop("platform", None)) is not None:
            values["levels"] = tuple(_on_platform(level, platform) for level in values["levels"])
        return _checked_family(Family(**values))
    values = own | _typed(given, _GPU_KEYS | {"base": str})
    if "base" in values:
        values = vars(other(values.pop("base"))) | values
    values.setdefault("platform", DEFAULT_PLATFORM)
    on_gpu = bool(values.keys() & _GPU_KEYS.keys() - _TARGET_KEYS.keys())
    if missing := [key for key in (_GPU_KEYS if on_gpu else _TARGET_KEYS) if key not in values]:
        raise _MistakeError(f"no value for {', '.join(missing)}; add them, or name a `base` target")
    return _checked_target(_checked_gpu(Gpu(**values)) if on_gpu else Target(**values))


def _typed(given: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in given.items():
        _expect_among(key, kinds, "key")
        strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
        values[key] = tuple(value) if strings else value
        if type(values[key]) is not kinds[key]:
            raise _MistakeError(f"{key} must be {_KINDS[kinds[key]]}, not {value!r}")
    return values


def _expect_among(word: str, choices: Collection[str], kind: str) -> None:
    if word not in choices:
        raise _MistakeError(f"unknown {kind} {word!r}; {suggestion(word, choices)}")


def _checked_target(target: Target) -> Target:
    _expect_among(target.triple, FEATURES, "triple")
    for name in target.requires:
        _expect_among(name, [feature.name for feature in FEATURES[target.triple]], "CPU feature")
    for feature in target.llvm_features:
        if not feature.startswith(("+", "-")):
            raise _MistakeError(f"{feature!r} in llvm_features must start with + or -")
    if not target.instructions:
        raise _MistakeError("instructions is empty")
    for key, (lowest, highest) in _RANGES.items():
        if not lowest <= (value := getattr(target, key)) <= highest:
            raise _MistakeError(f"{key} is {value}, but must be from {lowest} to {highest}")
    return _on_platform(target, target.platform)


def _checked_gpu(gpu: Gpu) -> Gpu:
    if str(gpu.sm) not in _SMS:
        raise _MistakeError(f"sm is {gpu.sm}, but must be one of {', '.join(_SMS)}")
    if gpu.multiprocessors < 1:
        raise _MistakeError(f"multiprocessors is {gpu.multiprocessors}, but must be at least 1")
    if gpu.architecture == "armv7":
        raise _MistakeError("a GPU needs a 64-bit host")
    return gpu


def _checked_family(family: Family) -> Family:
    if gpus := [level.name for level in family.levels if isinstance(level, Gpu)]:
        raise _MistakeError(f"{gpus[0]} is a GPU, and cannot be one of several levels")
    if not family.levels:
        raise _MistakeError("levels is empty")
    for better, worse in combinations(family.levels, 2):
        if better.triple != worse.triple:
            raise _MistakeError(f"{better.name} and {worse.name} are of different architectures")
        if better.platform != worse.platform:
            raise _MistakeError(
                f"{better.name} and {worse.name} are for different platforms; add a `platform`"
            )
        if set(better.requires) <= set(worse.requires):
            raise _MistakeError(
                f"{worse.name} would never be chosen, since {better.name} comes first "
                "and runs wherever it does"
            )
    return family
