"""A `vllm serve` for the benchmarks to talk to."""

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


class Server:
    def __init__(self, model: str, speculative_config: dict[str, Any] | None, *flags: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [str(Path(sys.executable).with_name("vllm")), "serve", model, *flags]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        if speculative_config:
            command += ["--speculative-config", json.dumps(speculative_config)]
        self.process = psutil.Popen(command, env=os.environ | LOCAL_ONLY, stdout=subprocess.DEVNULL)

    def wait(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self._get("health")
                return
            time.sleep(0.5)
        raise SystemExit("The server did not start.")

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^vllm:{name}\S* (.+)", self._get("metrics"), re.M)[0])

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

    def _get(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"{self.url}/{path}", timeout=60).read().decode()
