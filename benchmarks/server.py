"""A `vllm serve` for the benchmarks to talk to, and the helpers that the tests share."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import psutil

LOCAL_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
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


class Server:
    def __init__(self, model: str, speculative_config: dict[str, Any] | None, *flags: str) -> None:
        self.url, address = local_address()
        command = [str(VLLM), "serve", model, *flags, *address]
        if speculative_config:
            command += ["--speculative-config", json.dumps(speculative_config)]
        self.process = psutil.Popen(command, env=os.environ | LOCAL_ONLY, stdout=subprocess.DEVNULL)

    def wait(self) -> None:
        wait_for(self.url, self.process)

    def metric(self, name: str) -> float:
        return metric(self.url, name)

    def resident_bytes(self) -> int:
        """Over its processes, mapped files included. A shared page counts once for each."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
