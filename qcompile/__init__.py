"""Compiles a quantized neural network into one small, fast shared library.

Loading and running a library needs only NumPy. TVM is imported when `compile` is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile.errors import CompileError, VerifyError
from qcompile.runtime import LoadError, Model, load

__all__ = [
    "CompileError",
    "LoadError",
    "Model",
    "VerifyError",
    "bench",
    "compile",
    "load",
    "verify",
]

# The modules of the functions that are imported when first used.
_HOMES = {
    "bench": "qcompile.tools.bench",
    "compile": "qcompile.compiler",
    "verify": "qcompile.tools.verify",
}

if TYPE_CHECKING:
    from qcompile.compiler import compile
    from qcompile.tools.bench import bench
    from qcompile.tools.verify import verify
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
