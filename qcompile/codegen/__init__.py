"""From scheduled kernels to a shared library and its header."""

from qcompile.codegen.library import Sizes, write_library

__all__ = ["Sizes", "write_library"]
