"""The kinds of core that a device has, and the cache sizes that are worth trying for them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from qcompile.targets.reading import CACHE_BYTES

# Where sysfs gives no size, these are tried. They span the caches of common cores.
_USUAL_L1_BYTES, _USUAL_L2_BYTES = 32 << 10, (1 << 20, 256 << 10)
_SAME_KIND = 0.85  # cores of one kind may differ a little in their highest frequency


@dataclass(frozen=True)
class DataCache:
    level: int
    bytes: int | None  # None if sysfs does not say
    sharers: int  # how many of the usable cores share it

    def __str__(self) -> str:
        size = bytes_text(self.bytes) if self.bytes else "of unknown size"
        return f"L{self.level} {size}" + f" shared by {self.sharers}" * (self.sharers > 1)


@dataclass(frozen=True)
class CoreKind:
    count: int
    caches: tuple[DataCache, ...]  # the nearest first

    def __str__(self) -> str:
        caches = ", ".join(map(str, self.caches)) or "caches that sysfs does not list"
        return f"{self.count} {'core' if self.count == 1 else 'cores'} with {caches}"


def core_kinds(listing: str) -> list[CoreKind]:
    """The kinds in a runner's `describe_cores`, the fastest first."""
    files: dict[int, dict[str, str]] = defaultdict(dict)
    for core, name, content in re.findall(r"^(\d+) (\S+) (.+)$", listing, re.MULTILINE):
        files[int(core)][name] = content.strip()
    counts, speed = Counter[tuple[float, tuple[DataCache, ...]]](), math.inf
    for own in sorted(files.values(), key=_speed, reverse=True):
        speed = speed if _speed(own) >= _SAME_KIND * speed else _speed(own)
        counts[speed, _data_caches(own, files.keys())] += 1
    return [CoreKind(count, caches) for (_, caches), count in counts.items()]


def caches_to_try(kinds: Sequence[CoreKind], threads: int) -> list[tuple[int, int]]:
    """Pairs of `l1_bytes` and `l2_bytes`, the likeliest first.

    Threads that share a cache also share the weights in it, so a thread can use something between
    its own part and the whole. Both are tried, for each kind of core that the threads need.
    """
    pairs, placed = [], 0
    for kind in kinds or [CoreKind(threads, ())]:
        if placed >= threads:
            break
        l1 = next((cache for cache in kind.caches if cache.level == 1), None)
        l2 = next((cache for cache in kind.caches if cache.level > 1), None)
        for users in 1, threads:
            first = _part(l1, users) or _USUAL_L1_BYTES
            pairs += [(first, _part(l2, users) or usual) for usual in _USUAL_L2_BYTES]
        placed += kind.count
    return list(dict.fromkeys(pairs))


def bytes_text(size: int) -> str:
    return f"{size >> 20} MB" if size % 2**20 == 0 else f"{size >> 10} KB"


def _part(cache: DataCache | None, users: int) -> int | None:
    if not cache or not cache.bytes:
        return None
    return min(max(cache.bytes // min(users, cache.sharers), CACHE_BYTES[0]), CACHE_BYTES[1])


def _speed(files: Mapping[str, str]) -> int:
    text = files.get("cpu_capacity") or files.get("cpufreq/cpuinfo_max_freq", "")
    return int(text) if text.isdecimal() else 0


def _data_caches(files: Mapping[str, str], usable: Collection[int]) -> tuple[DataCache, ...]:
    caches = []
    for folder in {name.rpartition("/")[0] for name in files}:
        level = files.get(f"{folder}/level", "")
        if level.isdecimal() and files.get(f"{folder}/type") != "Instruction":
            size = re.fullmatch(r"(\d+)K", files.get(f"{folder}/size", ""))
            spans = re.findall(r"(\d+)(?:-(\d+))?", files.get(f"{folder}/shared_cpu_list", ""))
            sharers = sum(int(a) <= core <= int(b or a) for a, b in spans for core in usable)
            size_bytes = int(size[1]) << 10 if size else 0
            caches.append(DataCache(int(level), size_bytes or None, max(sharers, 1)))
    return tuple(sorted(caches, key=lambda cache: cache.level))
