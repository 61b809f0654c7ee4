"""The budget of a run, its progress bar, and Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qcompile.reporting.progress import progress

# How long after the end of the budget we may still wait for a device or time the whole model.
GRACE_SECONDS = 3
_TICK_SECONDS = 0.5


class Clock:
    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.reserved = 0.0  # seconds of the budget that are kept to confirm the layers' winners
        self.stopped = False  # by Ctrl-C
        self.status: Callable[[], str] = str  # gives the text beside the progress bar
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return 0 if self.stopped else self.budget - self.elapsed

    @property
    def search_left(self) -> float:
        return self.left - self.reserved

    def timeout(self, seconds: float) -> float:
        """`seconds`, or less if waiting that long would overrun the budget."""
        return min(seconds, max(self.search_left, 0) + GRACE_SECONDS)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Shows the progress bar and handles Ctrl-C while the block runs."""
        with self._interruptible(), progress("tuning", total=self.budget) as bar:
            done = threading.Event()

            def tick() -> None:
                while not done.wait(_TICK_SECONDS):
                    bar.set_postfix_str(self.status(), refresh=False)
                    bar.update(min(self.elapsed, self.budget) - bar.n)

            ticker = threading.Thread(target=tick)
            ticker.start()
            try:
                yield
            finally:
                done.set()
                ticker.join()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Remembers Ctrl-C, because TVM turns a `KeyboardInterrupt` into an error of its own."""

        def stop(*_: object) -> None:
            self.stopped = True
            raise KeyboardInterrupt

        ours = threading.current_thread() is threading.main_thread()
        ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if ours:
            signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if self.stopped:
                raise KeyboardInterrupt from None
