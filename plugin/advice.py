"""The command that `volley doctor`, `bench` and `adapt` each tell the user to run."""

import json
import shlex
from collections.abc import Iterable
from typing import Any


def serve_command(target: str, flags: Iterable[str], spec: dict[str, Any]) -> str:
    return shlex.join(["vllm", "serve", target, *flags, "--speculative-config", json.dumps(spec)])
