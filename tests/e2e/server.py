"""A real `vllm serve`."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.e2e.engines import ON_CPU, SHARE

VLLM = Path(sys.executable).with_name("vllm")


def fetch(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=9).read()


def metric(url, name):
    return float(re.search(rf"^vllm:{name}\S* (.+)", fetch(f"{url}/metrics").decode(), re.M)[1])


@contextlib.contextmanager
def launched(model, speculative_config, *flags, prefix=(), **variables):
    """Yields the process, which leads a session of its own. `prefix` is a command to run it in."""
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in SHARE.items())
    flags += ("--max-num-seqs", "4", "--speculative-config", json.dumps(speculative_config))
    process = subprocess.Popen(
        [*prefix, VLLM, "serve", model, *flags],
        # With this variable empty the host takes Triton to be usable, as it does beside a GPU.
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if ON_CPU else {}) | variables,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for(url, *processes):
    while True:
        assert all(process.poll() is None for process in processes), "the server exited"
        with contextlib.suppress(OSError):
            return fetch(f"{url}/health")
        time.sleep(0.5)


def local_address():
    """A URL on a free port, and the flags that serve it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return f"http://127.0.0.1:{port}", ("--host", "127.0.0.1", "--port", str(port))


@contextlib.contextmanager
def server(model, speculative_config, *flags):
    """Yields its URL."""
    url, address = local_address()
    with launched(model, speculative_config, *flags, *address) as process:
        wait_for(url, process)
        yield url
