"""Compiles a quantized neural network into one small, fast shared library.

Loading and running a library needs only NumPy. TVM is imported when `compile` is first used.
"""

from typing import TYPE_CHECKING, Any

from qcompile.errors import CompileError
from qcompile.runtime import LoadError, Model, load

__all__ = ["CompileError", "LoadError", "Model", "compile", "load"]

if TYPE_CHECKING:
    from qcompile.compiler import compile
else:

    def __getattr__(name: str) -> Any:
        if name != "compile":
            raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
        from qcompile.compiler import compile

        return compile
