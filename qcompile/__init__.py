"""Compiles a quantized neural network into one small, fast shared library.

Importing this package, and loading and running a library, need only NumPy. Each command of the
shell has a function here, which imports what else it needs when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile.errors import CompileError, DeviceError, InputError, VerifyError
from qcompile.runtime import GpuArray, LoadError, Model, load

__all__ = [
    "CompileError",
    "DeviceError",
    "GpuArray",
    "InputError",
    "LoadError",
    "Model",
    "Preprocessing",
    "VerifyError",
    "bench",
    "compile",
    "inspect",
    "list_targets",
    "load",
    "quantize",
    "race",
    "run",
    "tune",
    "verify",
]

# The module that defines each name that is imported on first use.
_LAZY_MODULES = {
    "Preprocessing": "qcompile.tools.images",
    "bench": "qcompile.tools.bench",
    "compile": "qcompile.compiler",
    "inspect": "qcompile.tools.inspect",
    "list_targets": "qcompile.tools.targets",
    "quantize": "qcompile.tools.quantize",
    "race": "qcompile.tools.race.racing",
    "run": "qcompile.tools.run",
    "tune": "qcompile.tuning",
    "verify": "qcompile.tools.verify",
}

if TYPE_CHECKING:
    from qcompile.compiler import compile
    from qcompile.tools.bench import bench
    from qcompile.tools.images import Preprocessing
    from qcompile.tools.inspect import inspect
    from qcompile.tools.quantize import quantize
    from qcompile.tools.race.racing import race
    from qcompile.tools.run import run
    from qcompile.tools.targets import list_targets
    from qcompile.tools.verify import verify
    from qcompile.tuning import tune
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
        return getattr(import_module(_LAZY_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_MODULES})
