"""The frontend for TensorFlow's frozen GraphDef, binary or text. It does not need TensorFlow.

`messages` declares the format, `source` reads the file, `interface` settles the inputs and outputs,
and `conversion` walks the nodes between them, handing each to its entry in `converters`.
"""

from qcompile.frontends.tensorflow.interface import convert
from qcompile.frontends.tensorflow.source import parse, refuse_saved_model

__all__ = ["convert", "parse", "refuse_saved_model"]
