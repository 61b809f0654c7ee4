"""Keeps built code, and the results of long searches, on disk from one compile to the next.

An entry is a file that is named by the hash of all that its content depends on, and starts with a
checksum. So entries never change or need a lock, and a damaged one is built again. The cache is
never a reason to fail: whatever cannot be read or written is done without.
"""

import ast
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

VARIABLE = "QCOMPILE_CACHE"
MOST_BYTES = 2**29

_PACKAGE = Path(__file__).parent
_CHECKSUM_BYTES = 32
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # an entry, or a draft of one

_bytes_until_trim = 0
_stand_ins: list[Path] = []


def key_of(*parts: str | bytes) -> str:
    digests = (hashlib.sha256(p.encode() if isinstance(p, str) else p).digest() for p in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def source_key(module: str) -> str:
    """Stands for the code of a module of ours, and of those that it imports, however indirectly.

    Take it at import, when the files still hold the code that runs.
    """
    texts: dict[Path, bytes] = {}
    waiting = [module]
    while waiting:
        package, *inner = waiting.pop().split(".")
        stem = _PACKAGE.joinpath(*inner)
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if package == "qcompile" and path not in texts and path.is_file():
                texts[path] = path.read_bytes()
                waiting += _imported_by(texts[path])
    # An installation without source cannot be told from another, so it shares nothing.
    return key_of(*texts.values()) if texts else secrets.token_hex()


def package_key() -> str:
    """Stands for all of our code, the C runtime included. Take it at import, too."""
    paths = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(_PACKAGE, followlinks=True)
        for name in names
        if name.endswith((".py", ".c", ".h", ".in"))
    )
    has_source = _PACKAGE / "cache.py" in paths
    return key_of(*map(Path.read_bytes, paths)) if has_source else secrets.token_hex()


def is_on() -> bool:
    return _folder() is not None


def largest_entry() -> int:
    """In bytes. A larger one would push out too many others."""
    return MOST_BYTES // 4


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or returned earlier for the same key."""
    if (data := find(key)) is None:
        keep(key, data := build())
    return data


def find(key: str) -> bytes | None:
    if (folder := _folder()) is not None:
        with suppress(OSError):
            entry = (folder / key).read_bytes()
            if entry[:_CHECKSUM_BYTES] == _checksum(key, data := entry[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    os.utime(folder / key)
                return data
    return None


def keep(key: str, data: bytes) -> None:
    if (folder := _folder()) is not None and len(data) <= largest_entry():
        with suppress(OSError):
            _store(folder, key, _checksum(key, data) + data)


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """For code that is soon discarded, and should not push the user's out of the cache."""
    _stand_ins.append(folder)
    try:
        yield
    finally:
        _stand_ins.remove(folder)


def _imported_by(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def _folder() -> Path | None:
    if _stand_ins:
        return _stand_ins[-1]
    if setting := os.environ.get(VARIABLE):
        return None if setting == "off" else Path(setting)
    with suppress(RuntimeError):  # there is no home
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qcompile"
    return None


def _checksum(key: str, data: bytes) -> bytes:
    return bytes.fromhex(key_of(key, data))


def _store(folder: Path, key: str, entry: bytes) -> None:
    global _bytes_until_trim
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = folder / f"{key}.{secrets.token_hex(8)}"
    try:
        draft.touch(mode=0o600)  # it may hold weights
        draft.write_bytes(entry)
        draft.replace(folder / key)
    finally:
        draft.unlink(missing_ok=True)
    _bytes_until_trim -= len(entry)
    if _bytes_until_trim < 0:
        _bytes_until_trim = MOST_BYTES // 8
        _trim(folder, MOST_BYTES - _bytes_until_trim)


def _trim(folder: Path, room: int) -> None:
    """Keeps the entries that were used last, and any file that is not ours."""
    found = []
    for path in folder.iterdir():
        with suppress(OSError):  # another compile may be trimming too
            if _OUR_FILE.fullmatch(path.name):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
