"""NumPy's .npy and .npz files, read a piece at a time so that they may be larger than memory.

Not through `np.load` and `np.savez`, to which names such as "file" and "x.npy" mean something else.
"""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str | None  # of a .npz file
    shape: tuple[int, ...]
    dtype: np.dtype

    def pieces(self, count: int) -> Iterator[np.ndarray]:
        """The elements in C order, as `count` flat arrays of one size."""
        size = math.prod(self.shape)
        with _stream(self.path, self.member) as stream:
            if _header(stream)[1]:
                yield from np.split(
                    self._next(stream, size).reshape(self.shape[::-1]).T.flat[:], count
                )
            else:
                yield from (self._next(stream, size // count) for _ in range(count))

    def _next(self, stream: IO[bytes], size: int) -> np.ndarray:
        return np.frombuffer(stream.read(size * self.dtype.itemsize), self.dtype, size)


def stored_arrays(path: Path) -> dict[str, StoredArray] | None:
    """The arrays by name, which is "" in a .npy file. None if the content is of neither format."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    members: list[str | None] = [None]
    if start.startswith(b"PK"):
        with _intact(), zipfile.ZipFile(path) as archive:
            members = [*archive.namelist()]
    elif start != npy.MAGIC_PREFIX:
        return None
    arrays = {}
    for member in members:
        with _stream(path, member) as stream:
            shape, _, dtype = _header(stream)
        arrays[(member or "").removesuffix(".npy")] = StoredArray(path, member, shape, dtype)
    return arrays


def write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array)


@contextmanager
def _intact() -> Iterator[None]:
    try:
        yield
    except Exception:  # a damaged file fails in the ways of zip, zlib and NumPy's parser
        raise ValueError("truncated, damaged, or not a file of NumPy arrays") from None


@contextmanager
def _stream(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with _intact(), path.open("rb") as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive:
                yield archive.open(member)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
