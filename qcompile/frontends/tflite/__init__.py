"""The TFLite frontend.

`source` reads the file, and `conversion` walks the operators between the chosen inputs and outputs,
handing each to its entry in `converters`, or for LiteRT's own bits in `reference`.
"""

from qcompile.frontends.tflite.conversion import convert
from qcompile.frontends.tflite.source import parse

__all__ = ["convert", "parse"]
