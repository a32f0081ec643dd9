"""When the CPU worker stops its threads spinning. benchmarks/neighbour.py measures the gain."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from vllm_volley.backends.cpu import neighbours
from vllm_volley.ops.cpu import library


def test_spinning_stops_under_contention_and_resumes_only_well_below_it(monkeypatch):
    waiting, total, calls = iter([0, 0, 0.4, 0.7, 0.4, 1, 0.2, 0.4]), 0, []

    def seconds_queued():
        nonlocal total
        total += (share := next(waiting)) * neighbours.SECONDS
        calls.append(share)
        return {"worker": total, f"new at {len(calls)}": 99}

    monkeypatch.setattr(neighbours, "_seconds_queued", seconds_queued)
    monkeypatch.setattr(neighbours, "time", mock.Mock())
    monkeypatch.setattr(library, "call", lambda _, count: calls.append(f"hold {count}"))
    with pytest.raises(StopIteration):
        neighbours._watch()
    hold = f"hold {len(os.sched_getaffinity(0))}"
    assert calls == [0, 0, 0.4, 0.7, hold, 0.4, 1, 0.2, "hold 0", 0.4]


def test_the_kernel_reports_the_wait_for_a_core_that_another_process_has():
    def share_a_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # The child inherits it.
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            before, end = sum(neighbours._seconds_queued().values()), time.thread_time() + 0.3
            while time.thread_time() < end:
                pass
            busy.kill()
        return sum(neighbours._seconds_queued().values()) - before

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(share_a_core).result() > 0.05


def test_idle_threads_exist_until_they_are_let_go():
    def threads():
        return set(os.listdir("/proc/self/task"))

    with ThreadPoolExecutor(1) as watch:
        before = watch.submit(threads).result()
        watch.submit(library.call, "hold_idle_threads", 3).result()
        assert len(threads() - before) == 3
        watch.submit(library.call, "hold_idle_threads", 0).result()
        time.sleep(0.1)  # A thread that was joined is listed a moment longer.
        assert not threads() - before
