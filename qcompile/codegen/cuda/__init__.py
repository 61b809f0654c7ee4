"""From scheduled kernels to the device code and host tables of a GPU library."""

from qcompile.codegen.cuda.objects import write_objects

__all__ = ["write_objects"]
