"""Predicts a model's speed-up on more cores from one thread's time in each step.

It is Amdahl's law, with each step's count of iterations: `n` iterations on `k` equal cores take the
time of `ceil(n / k)`. Waiting, shared caches and the memory bus are left out, so it is a bound.
"""

from dataclasses import dataclass

import numpy as np

CORE_COUNTS = 2, 4, 8


@dataclass(frozen=True)
class ThreadScaling:
    serial_share: float  # of the time, in steps that one thread runs
    narrow_share: float  # in the other steps that have too few iterations for eight cores
    speed_ups: dict[int, float]  # by the number of cores

    def __str__(self) -> str:
        speed_ups = ", ".join(f"{x:.2f} on {cores}" for cores, x in self.speed_ups.items())
        return (
            f"serial share: {self.serial_share:.1%}, and {self.narrow_share:.1%} in loops of under "
            f"{CORE_COUNTS[-1]} iterations; predicted speed-up: at most {speed_ups} cores"
        )


def predict_scaling(seconds: np.ndarray, iterations: np.ndarray) -> ThreadScaling:
    """Both are by step. A step without iterations, such as one that binds a size, is serial."""
    seconds = np.maximum(seconds, 1e-12)  # a coarse clock may see no time in any step
    shares, counts = seconds / seconds.sum(), np.maximum(iterations, 1)
    return ThreadScaling(
        serial_share=float(shares[counts == 1].sum()),
        narrow_share=float(shares[(counts > 1) & (counts < CORE_COUNTS[-1])].sum()),
        speed_ups={k: 1 / float(shares @ (np.ceil(counts / k) / counts)) for k in CORE_COUNTS},
    )
