"""Whether one library is faster than others, from rounds in which each had a turn.

It is a sign test on the ratios within a round. That assumes nothing about the noise, which on a
real machine has drift and long tails. The rounds are looked at only a few times, since each look is
another chance to be fooled.
"""

import math

import numpy as np

LOOKS = 8, 16, 32  # after so many rounds
LEAST_GAIN = 0.005
_FALSE_WIN_CHANCE = 0.011  # at each look, for libraries of equal speed; 13 wins of 16 pass
# While a quarter of the rounds have a lower ratio than this, noise may be hiding a large gain.
_PROMISING = 0.97


def is_faster(times: np.ndarray) -> bool:
    """Whether the first column of [round, library] is clearly below each of the others."""
    ratios = times[:, :1] / times[:, 1:]
    wins, rounds = int((ratios < 1).sum(axis=0).min()), len(times)
    chance = sum(math.comb(rounds, n) for n in range(wins, rounds + 1)) / 2**rounds
    return chance < _FALSE_WIN_CHANCE and bool(np.median(ratios, axis=0).max() < 1 - LEAST_GAIN)


def is_settled(times: np.ndarray) -> bool:
    """Whether to stop: the first library has won, shows no promise, or has had all its rounds."""
    if len(times) not in LOOKS:
        return False
    low, median = np.quantile(times[:, :1] / times[:, 1:], [0.25, 0.5], axis=0).max(axis=1)
    hopeless = median >= (1 if len(times) == LOOKS[0] else 1 - LEAST_GAIN) and low > _PROMISING
    return is_faster(times) or bool(hopeless) or len(times) == LOOKS[-1]
