"""Runs in the ARM build of Python, under QEMU. Makes a task's calls, and signals to counter.c.

python -m benchmarks.arm.guest TASK.pickle [peer]
"""

import contextlib
import ctypes
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import language_runtimes, peers
from benchmarks.arm.tasks import PlannedCall, RaceTask
from qcompile.devices.local import LocalModel

BEGIN, END, LOADED, WATCH = range(0x7A7A01, 0x7A7A05)
_SYS_GETPGID = 155


def signal(number: int) -> None:
    with contextlib.suppress(OSError):
        os.getpgid(number)


def count(call: Callable[[], object]) -> None:
    signal(BEGIN)
    call()
    signal(END)


def count_by_step(model: LocalModel, call: PlannedCall) -> None:
    """The runtime times each step, which tells the plugin where one ends."""
    timed, steps = model.timed_call(call.feeds)
    times = np.zeros(steps, np.int64)
    words = _SYS_GETPGID, WATCH, times.ctypes.data, times.size
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, words))
    count(partial(timed, times.ctypes.data))


def run_ours(task: RaceTask) -> None:
    """A repeated call is counted twice: by step, and then without the clock."""
    model = LocalModel(task.library, threads=1)
    signal(LOADED)
    for call in task.calls:
        if call.resets:
            model.reset()
        if call.repeated or not call.title:
            model.run(call.feeds)
        if call.title:
            count_by_step(model, call)
        if call.repeated:
            count(partial(model.run, call.feeds))


def run_peer(task: RaceTask) -> None:
    feeds = dict(task.calls[0].feeds)
    if task.kind == "language":
        peer = language_runtimes.OnnxRuntimeLanguageModel(task.model, 1, task.head_size)
        run = lambda: peer.feed(feeds["input_ids"][0].tolist())  # noqa: E731
    elif task.kind == "whisper":
        peer = language_runtimes.OnnxRuntimeWhisper(task.model, 1)
        run = partial(peer.run, feeds)
    else:
        run = peers.PEERS[peers.READERS[task.model.suffix][0]](task.model, feeds, 1)
    for call in task.calls:
        feeds.update(call.feeds)
        if call.resets:
            peer.reset()
        if call.repeated or not call.title:
            run()
        if call.title:
            count(run)


if __name__ == "__main__":
    given = pickle.loads(Path(sys.argv[1]).read_bytes())
    run_ours(given)
    if "peer" in sys.argv[2:]:
        run_peer(given)
