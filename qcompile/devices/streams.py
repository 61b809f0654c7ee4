"""Times calls on random inputs. Where a state grows, each call has the sizes that it then needs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np

from qcompile.devices.device import LoadedModel
from qcompile.devices.samples import random_inputs
from qcompile.support.input_sizes import InputSizes, Sizes, sizes_text


def inputs_at(variant: InputSizes, sizes: Sizes) -> dict[str, np.ndarray]:
    """Random inputs, with the flags that choose this variant."""
    inputs = random_inputs(variant.ports_at(sizes))
    return inputs | {x: np.full_like(inputs[x], flag) for x, flag in variant.flags.items()}


class CallStream:
    """Calls of one variant at `sizes`, which may include the extents that its states start at.

    A state that is full is reset and filled up to those again. `calls` has the sizes of the calls
    that were timed last.
    """

    def __init__(self, model: LoadedModel, variant: InputSizes, sizes: Sizes) -> None:
        self._model, self._variant, self._sizes = model, variant, sizes
        self._grows = any(each.changes for each in variant.carried)
        self._growing = self._growing_calls()
        self._inputs = inputs_at(self._variant, sizes)
        self.calls = [sizes]

    def run(self) -> dict[str, np.ndarray]:
        return self._model.run(
            inputs_at(self._variant, next(self._growing)) if self._grows else self._fixed()
        )

    def time(self, seconds: float, fewest: int) -> np.ndarray:
        """As `LoadedModel.time`."""
        return self._timed(self._model.time, seconds, fewest)

    def time_steps(self, seconds: float, fewest: int) -> np.ndarray:
        """As `LoadedModel.time_steps`."""
        return self._timed(self._model.time_steps, seconds, fewest)

    def _timed(self, timer: Callable[..., Any], seconds: float, fewest: int) -> np.ndarray:
        if not self._grows:
            return np.asarray(timer(self._fixed(), seconds, fewest))
        self._growing, self.calls = self._growing_calls(), []
        times: list[Any] = []
        while len(times) < fewest or seconds > 0:
            self.calls.append(next(self._growing))
            start = perf_counter()
            times.append(timer(inputs_at(self._variant, self.calls[-1]), 0, 1)[0])
            seconds -= perf_counter() - start
            if self._variant.state_after(self.calls[-1]) is None and self._needs_filling:
                seconds = 0  # filling it again may take much longer than these calls
        return np.array(times)

    @property
    def _needs_filling(self) -> bool:
        return any(self._sizes[name] != low for name, low in self._variant.first_state.items())

    def _fixed(self) -> dict[str, np.ndarray]:
        if self._variant.carried:  # another variant may have left the states with other extents
            self._model.reset()
        return self._inputs

    def _growing_calls(self) -> Iterator[Sizes]:
        variant, sizes = self._variant, self._sizes
        while True:
            self._model.reset()
            self._fill()
            yield (call := sizes)
            with suppress(ValueError):  # an input that grows with the state has reached its end
                while state := variant.state_after(call):
                    call = variant.nearest(sizes, state)
                    if any(call[x] != sizes[x] for x in variant.growth):
                        break
                    yield call

    def _fill(self) -> None:
        """Brings the states from a reset to the extents in `sizes`, in large calls."""
        variant = self._variant
        state = {each.name: self._sizes[each.name] for each in variant.carried}
        goal, state = state, state | variant.first_state
        wanted = {name: variant.ranges[name][-1] for name in variant.growth}
        while state != goal:
            call = variant.nearest(wanted, state)
            after = variant.state_after(call)
            if after and after != state and all(after[name] <= goal[name] for name in goal):
                self._model.run(inputs_at(self._variant, call))
                state = after
            elif any(wanted.values()):
                wanted = {name: size // 2 for name, size in wanted.items()}
            else:
                raise ValueError(f"no calls were found that bring the state to {sizes_text(goal)}")
