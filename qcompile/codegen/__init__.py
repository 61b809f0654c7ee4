"""From scheduled kernels to a shared library and its header."""

from qcompile.codegen.library import Sizes, write_library
from qcompile.codegen.soundness import check_profile

__all__ = ["Sizes", "check_profile", "write_library"]
