"""Talking to a `vllm serve` on this machine. The benchmarks use these too."""

import contextlib
import re
import socket
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

VLLM = Path(sys.executable).with_name("vllm")


def local_address() -> tuple[str, tuple[str, ...]]:
    """A URL on a free port, and the flags that serve it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return f"http://127.0.0.1:{port}", ("--host", "127.0.0.1", "--port", str(port))


def fetch(url: str | urllib.request.Request) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(url, timeout=60).read()


def metric(url: str, name: str) -> float:
    return float(re.findall(rf"^vllm:{name}\S* (.+)", fetch(f"{url}/metrics").decode(), re.M)[0])


def wait_for(url: str, *processes: Any) -> None:
    while all(process.poll() is None for process in processes):
        with contextlib.suppress(OSError):
            fetch(f"{url}/health")
            return
        time.sleep(0.5)
    raise RuntimeError("The server exited before it was ready.")
