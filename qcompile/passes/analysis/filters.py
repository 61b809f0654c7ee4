"""The constant weights of a convolution or a matmul, seen by input and by output channel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, op_name, operands_of, shape_of, value_of

_CONVOLUTIONS = ops.CONV2D, ops.FLOAT_CONV2D


@dataclass(frozen=True)
class Filters:
    weights: np.ndarray
    zero: np.ndarray  # the weights' zero point, with their rank
    input_axis: int
    output_axis: int
    is_depthwise: bool  # whether each output has its own input; otherwise it reads all of them

    @cached_property
    def _is_zero(self) -> np.ndarray:
        return self.weights == self.zero

    def _all_zero_along(self, axis: int) -> np.ndarray:
        others = tuple(n for n in range(self.weights.ndim) if n != axis)
        return np.asarray(self._is_zero.all(others))

    @cached_property
    def zero_outputs(self) -> np.ndarray:
        """Whether each output channel has only zero weights."""
        return self._all_zero_along(self.output_axis)

    @cached_property
    def unread_inputs(self) -> np.ndarray:
        """Whether each input channel meets only zero weights."""
        return self._all_zero_along(self.input_axis)


def filters_of(call: relax.Call) -> Filters | None:
    """None unless it is a dense or a plain depthwise layer with one literal set of weights."""
    if op_name(call) not in (*_CONVOLUTIONS, ops.MATMUL, ops.FLOAT_MATMUL):
        return None
    x, w, *zeros = operands_of(call)
    weights, zero = value_of(w), value_of(zeros[1]) if zeros else np.float32(0)
    if weights is None or zero is None or not weights.size or len(shape_of(x)) < 2:
        return None
    zero = np.array(zero, ndmin=weights.ndim)
    if op_name(call) not in _CONVOLUTIONS:
        return Filters(weights, zero, 0, 1, is_depthwise=False) if weights.ndim == 2 else None
    groups = attributes_of(call)["groups"]
    if groups == 1:
        return Filters(weights, zero, 3, 0, is_depthwise=False)
    is_depthwise = groups == len(weights) == shape_of(x)[-1]
    return Filters(weights, zero, 0, 0, is_depthwise) if is_depthwise else None
