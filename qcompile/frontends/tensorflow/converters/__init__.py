"""One converter for each op, by family. Importing this package fills the tables."""

from qcompile.frontends.tensorflow.converters import (  # noqa: F401
    arithmetic,
    dequantized,
    images,
    quantization,
    shapes,
)
from qcompile.frontends.tensorflow.node import CONVERTERS, DEQUANTIZING_CONVERTERS

__all__ = ["CONVERTERS", "DEQUANTIZING_CONVERTERS"]
