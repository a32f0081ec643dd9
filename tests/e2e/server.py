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
def server(model, speculative_config, *flags):
    """Yields its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    spec = json.dumps(speculative_config)
    flags += ("--host", "127.0.0.1", "--port", str(port))
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in SHARE.items())
    process = subprocess.Popen(
        [VLLM, "serve", model, *flags, "--max-num-seqs", "4", "--speculative-config", spec],
        # With this variable empty the host takes Triton to be usable, as it does beside a GPU.
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if ON_CPU else {}),
        start_new_session=True,
    )
    try:
        while True:
            assert process.poll() is None, "the server exited"
            with contextlib.suppress(OSError):
                fetch(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
