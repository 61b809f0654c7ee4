"""Runs a task under QEMU, in an ARM Python with the peers, which the first run downloads."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.arm.cores import EstimatedCore
from benchmarks.arm.tasks import RaceTask
from qcompile.support.cache import cache_home

HOME = (cache_home() or Path(tempfile.gettempdir())) / "qcompile-arm"
_REPOSITORY = Path(__file__).parents[2]

_PYTHON = "3.11"  # Debian 12's
_DEBIAN_PACKAGES = (
    *(f"python{_PYTHON}-minimal", f"libpython{_PYTHON}-minimal", f"libpython{_PYTHON}-stdlib"),
    *("libc6", "libgcc-s1", "libstdc++6", "zlib1g", "libexpat1", "libffi8", "libssl3"),
    *("libbz2-1.0", "liblzma5"),
)
_PEER_PACKAGES = {".onnx": "onnxruntime", ".tflite": "ai_edge_litert"}
_PROGRAMS = {"qemu-aarch64": "qemu-user", "llvm-mca-22": "llvm-22", "gcc": "gcc"}


class CodeBlock(NamedTuple):
    """Instructions up to a branch, as QEMU translates them."""

    address: int
    code: bytes


# How often each block ran in one call, by the library's step. Step -1 is all that is outside them.
Counts = dict[int, Counter[CodeBlock]]


def set_up() -> None:
    if missing := [package for name, package in _PROGRAMS.items() if not shutil.which(name)]:
        sys.exit(f"the estimate needs Debian 12's packages {', '.join(missing)}")
    HOME.mkdir(parents=True, exist_ok=True)
    for name, download in ("root", _download_python), ("site", _download_peers):
        if not (HOME / name).exists():
            with tempfile.TemporaryDirectory(dir=HOME) as scratch:
                download(Path(scratch, name))
                Path(scratch, name).rename(HOME / name)


def _download_python(root: Path) -> None:
    """With package lists of its own, so that it needs no rights and changes nothing."""
    lists = root.with_name("lists")
    (lists / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apt += [f"-oDir::State::Lists={lists}", f"-oDir::Cache={lists.parent}"]
    for words in ["update"], ["download", *_DEBIAN_PACKAGES]:
        subprocess.run([*apt, *words], cwd=root.parent, check=True)
    for package in root.parent.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, root], check=True)


def _download_peers(site: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    pip += [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28, 35)]
    pip += [f"--python-version={_PYTHON}", f"--target={site}"]
    subprocess.run([*pip, "numpy", *_PEER_PACKAGES.values()], check=True)


def peer_version(model: Path) -> str:
    if model.suffix not in _PEER_PACKAGES:
        sys.exit(f"{model} has no peer: only ONNX and TFLite models have one")
    (found,) = (HOME / "site").glob(f"{_PEER_PACKAGES[model.suffix]}-*.dist-info")
    return found.stem.partition("-")[2]


def emulate(task: RaceTask, core: EstimatedCore, with_peer: bool) -> Iterator[Counts]:
    """The counts of each call that the guest marks: ours, and then the peer's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plugin, source = folder / "counter.so", Path(__file__).with_name("counter.c")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", plugin], check=True)
        (folder / "task.pickle").write_bytes(pickle.dumps(task))
        command = [shutil.which("qemu-aarch64"), "-cpu", core.qemu_cpu, "-plugin", plugin]
        command += ["-L", _root_for(core, folder / "root"), HOME / f"root/usr/bin/python{_PYTHON}"]
        command += ["-m", "benchmarks.arm.guest", folder / "task.pickle", *["peer"] * with_peer]
        environment = {
            "COUNTS": folder / "counts",
            "PYTHONHOME": HOME / "root/usr",
            "PYTHONPATH": f"{HOME / 'site'}:{_REPOSITORY}",
            "PYTHONHASHSEED": "0",  # so that the counts repeat
            "OPENBLAS_NUM_THREADS": "1",
        }
        subprocess.run(command, env=environment, check=True)
        yield from read_counts(folder / "counts")


def _root_for(core: EstimatedCore, root: Path) -> Path:
    """The guest's files, with the core's /proc/cpuinfo. Others are the host's, as is /sys."""
    (root / "proc").mkdir(parents=True)
    for folder in (HOME / "root").iterdir():
        (root / folder.name).symlink_to(folder)
    fields = f"Features\t: fp asimd {core.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    fields += f"CPU variant\t: 0x0\nCPU part\t: {core.part:#x}\nCPU revision\t: 1\n"
    processors = (f"processor\t: {n}\n{fields}\n" for n in range(os.cpu_count() or 1))
    (root / "proc/cpuinfo").write_text("".join(processors))
    return root


def read_counts(path: Path) -> Iterator[Counts]:
    counts: Counts = defaultdict(Counter)
    run: Counter[CodeBlock] = Counter()
    with path.open() as lines:
        for line in lines:
            match line.split():
                case ["end"]:
                    yield counts
                    counts = defaultdict(Counter)
                case ["step", step]:
                    counts[int(step)].update(run)
                    run.clear()
                case [address, count, code]:
                    run[CodeBlock(int(address), bytes.fromhex(code))] += int(count)
