"""Means, and the layers that normalize by them."""

import math
from collections.abc import Sequence

from qcompile.frontends.tensor import Tensor


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    count = math.prod(x.shape[axis] for axis in set(map(x.axis, axes)))
    return x.reduce("sum", axes, keepdims) / count


def root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return (mean(x * x, axes) + epsilon).apply("sqrt")


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation over `axes`, then that mean and that deviation."""
    center = mean(x, axes)
    centered = x - center
    deviation = root_mean_square(centered, axes, epsilon)
    return centered / deviation, center, deviation


def batch_norm(
    x: Tensor, gain: Tensor, bias: Tensor, center: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """One multiplication and one addition, by constants if the statistics are constant."""
    factor = 1 / (variance + epsilon).apply("sqrt") * gain
    return x * factor + (bias - center * factor)
