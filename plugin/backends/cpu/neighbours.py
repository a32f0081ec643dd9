"""Stops the worker's threads from spinning while other processes compete for their cores.

OpenMP's threads spin at each barrier, which is fastest while each has a core. But when one is
preempted the rest spin on, often on the very core that it needs, and a step takes many times as
long. libgomp fixes its policy when torch is imported, with one exception: it hardly spins while
the process has more OpenMP threads than cores. So idle threads switch the spinning off and on.
The number of working threads stays the same, and so do the results.
"""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

from ...ops.cpu import library

# Between two looks. Less reacts sooner, and interrupts the work more often.
SECONDS = 0.25
# The cores are contended once so many threads wait for one on average, and until so few do. On two
# cores the engine's own threads and front end come to 0.1 to 0.4, and a busy process to over 0.6.
CONTENDED, FREE = 0.5, 0.3


@functools.cache
def watch() -> None:
    threading.Thread(target=_watch, name="volley-neighbours", daemon=True).start()


def _watch() -> None:
    is_contended, before = False, _seconds_queued()
    while True:
        time.sleep(SECONDS)
        now = _seconds_queued()
        waiting = sum(it - before.get(thread, it) for thread, it in now.items()) / SECONDS
        if is_contended != (waiting > (FREE if is_contended else CONTENDED)):
            is_contended = not is_contended
            library.call("hold_idle_threads", len(os.sched_getaffinity(0)) * is_contended)
        before = now


def _seconds_queued() -> dict[str, float]:
    """For each of this process's threads, how long it has been ready to run but had no core."""
    queued = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has just ended.
            statistics = Path(f"/proc/self/task/{thread}/schedstat").read_bytes()
            queued[thread] = int(statistics.split()[1]) / 1e9
    return queued
