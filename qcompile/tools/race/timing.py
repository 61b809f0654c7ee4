"""Interleaved timing: calls take turns, so that a drift in the machine's speed hits all alike."""

import statistics
import time
from collections.abc import Callable, Iterable

TURN_SECONDS = 0.2
# Lets the last runtime's threads stop spinning, so that they take no core from the next.
PAUSE_SECONDS = 0.1


def turn(
    call: Callable[[], object], seconds: float = TURN_SECONDS, pause: float = PAUSE_SECONDS
) -> float:
    """The median time of a call, when it is repeated for `seconds`."""
    time.sleep(pause)
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def take_turns(calls: Iterable[Callable[[], object]], rounds: int, **options: float) -> list[float]:
    """For each call, the median over rounds of its turn's time."""
    calls = list(calls)
    turns = [[turn(call, **options) for call in calls] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns)]
