"""Runs GPU libraries without a GPU: in a process whose loader finds driver.c as libcuda.so.1."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from qcompile import runtime
from qcompile.codegen.cuda import nvrtc

HERE = Path(__file__).parent
SOURCES = HERE / "driver.c", *sorted((HERE / "emulator").glob("*.c"))

# The emulator rounds each float operation on its own, in a mode that it sets at run time.
FLAGS = (
    "-shared -fPIC -g0 -s -O2 -fno-unroll-loops -w -D_GNU_SOURCE -UNDEBUG -ffp-contract=off "
    "-fno-strict-aliasing -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic"
)
TRAP_STATUS = 70


class PtxTrap(AssertionError):
    """A kernel did something that is undefined on a GPU, or that the emulator does not know."""


class EmulatedLaunch(NamedTuple):
    """One launch, with its passes over the banks of shared memory."""

    kernel: str
    phases: int  # the passes that its accesses would take if none conflicted
    bank_conflicts: int  # the passes beyond those


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.images = []  # what NVRTC has compiled, for tests that read it
        self.launches = []  # those of the latest `evaluate` or `run`
        self._compile_image = nvrtc.compile_image
        shutil.copy(runtime.__file__, folder)
        compiler = sys.executable, "-m", "ziglang", "cc"
        command = [*compiler, *FLAGS.split(), *SOURCES, "-o", folder / "libcuda.so.1", "-lm"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr[:3000]

    def compile_image(self, source, sm):
        """NVRTC's own, but it remembers the image."""
        image = self._compile_image(source, sm)
        self.images.append(image)
        return image

    def forget(self):
        self.images.clear()

    def environment(self, **settings):
        """`settings` are those that driver.c reads, such as `sm=75`."""
        own = {f"STAND_IN_{key.upper()}": str(value) for key, value in settings.items()}
        return os.environ | own | {"LD_LIBRARY_PATH": str(self.folder)}

    def evaluate(self, code, *arguments, **settings):
        """The `result` that `code` sets, given `runtime` and `arguments`."""
        program = (
            "import pickle, sys, runtime\narguments = pickle.load(sys.stdin.buffer)\n"
            f"{code}\npickle.dump(result, sys.stdout.buffer)"
        )
        log = self.folder / "launches.txt"
        log.write_text("")
        done = subprocess.run(
            [sys.executable, "-c", program],
            input=pickle.dumps(arguments),
            capture_output=True,
            cwd=self.folder,
            env=self.environment(launches=log, **settings),
        )
        if done.returncode == TRAP_STATUS:
            raise PtxTrap(done.stderr.decode())
        assert not done.returncode, f"status {done.returncode}: {done.stderr.decode()}"
        lines = map(str.split, log.read_text().splitlines())
        self.launches = [EmulatedLaunch(name, *map(int, counts)) for name, *counts in lines]
        return pickle.loads(done.stdout)

    def run(self, library, *calls, **settings):
        """The list of outputs of each call in turn, on one context."""
        code = (
            "model = runtime.load(arguments[0])\nnames = [port.name for port in model.inputs]\n"
            "result = [list(model.run(dict(zip(names, call))).values()) for call in arguments[1:]]"
        )
        return self.evaluate(code, str(library), *calls, **settings)
