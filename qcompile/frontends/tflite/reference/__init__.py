"""Quantized ops with the bits of LiteRT's reference kernels, where those are not the default's.

Each factor is computed in the precision and the order in which LiteRT 2.4 computes it. Scales are
float32, and so is arithmetic on them unless one is converted first.
"""

from qcompile.frontends.tflite.node import REFERENCE_CONVERTERS
from qcompile.frontends.tflite.reference import (  # noqa: F401 (they fill REFERENCE_CONVERTERS)
    activations,
    arithmetic,
    images,
    reduction,
    softmax,
)

__all__ = ["REFERENCE_CONVERTERS"]
