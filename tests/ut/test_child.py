"""The process in which `volley bench` and `volley adapt` run an engine, here with none in it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.commands import heeding_signals, is_alive
from vllm_volley.cli import child

ENGINE = """
import os, signal, subprocess, sys, time

def with_a_worker(*_):
    worker = subprocess.Popen(["sleep", "600"])
    yield os.getpid(), worker.pid
    time.sleep(600)

def refusing():
    yield 1
    raise ValueError("No.")

def killed():
    worker = subprocess.Popen(["sleep", "600"], close_fds=False)
    yield os.getpid(), worker.pid
    os.kill(os.getpid(), signal.SIGKILL)
"""
COMMAND = """
import sys
from vllm_volley import cli
from vllm_volley.cli import bench, child

def run(args):
    with child.running("made_up_engine:with_a_worker") as results:
        for pids in results:
            print(*pids, flush=True)

bench.run = run
sys.exit(cli.main(["bench", "model"]))
"""


@pytest.fixture(autouse=True)
def _made_up_engine(tmp_path, monkeypatch):
    Path(tmp_path, "made_up_engine.py").write_text(ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_traceback(stop):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", COMMAND]
    with subprocess.Popen(command, preexec_fn=heeding_signals, **pipes) as volley:
        processes = [psutil.Process(int(pid)) for pid in volley.stdout.readline().split()]
        volley.send_signal(stop)
        # The engine and its worker hold the pipes too, so these close only when both have gone.
        _, errors = volley.communicate(timeout=60)
    assert len(processes) == 2
    if stop != signal.SIGKILL:
        assert (volley.returncode, errors) == (
            128 + stop,
            f"volley bench: stopped by {stop.name}.\n",
        )
        assert not any(map(is_alive, processes))


def test_a_refusal_comes_after_what_was_yielded():
    with child.running("made_up_engine:refusing") as results:
        assert next(results) == 1
        with pytest.raises(ValueError, match=r"^No\.$"):
            next(results)


def test_a_crash_is_reported_and_its_worker_is_stopped():
    with child.running("made_up_engine:killed") as results:
        worker = psutil.Process(next(results)[1])
        with pytest.raises(child.Crashed, match=r"status -9\. It may have run out of memory"):
            next(results)
    assert not is_alive(worker)
