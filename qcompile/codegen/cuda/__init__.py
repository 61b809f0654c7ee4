"""From scheduled kernels to the device code and host tables of a GPU library."""

from qcompile.codegen.cuda.objects import kernel_listings, write_objects

__all__ = ["kernel_listings", "write_objects"]
