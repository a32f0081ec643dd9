"""A `vllm serve` for the benchmarks to talk to."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.serving import VLLM, local_address, metric, wait_for

LOCAL_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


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
