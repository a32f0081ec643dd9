"""A real `vllm serve`."""

import contextlib
import json
import os
import signal
import subprocess

from tests.e2e.engines import ON_CPU, SHARE
from tests.serving import VLLM, local_address, wait_for


@contextlib.contextmanager
def launched(model, speculative_config, *flags, prefix=(), **variables):
    """Yields the process, which leads a session of its own. `prefix` is a command to run it in."""
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in SHARE.items())
    flags += ("--max-num-seqs", "4", "--speculative-config", json.dumps(speculative_config))
    process = subprocess.Popen(
        [*prefix, VLLM, "serve", model, *flags],
        # With this variable empty vLLM takes Triton to be usable, as it does beside a GPU.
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


@contextlib.contextmanager
def server(model, speculative_config, *flags):
    """Yields its URL."""
    url, address = local_address()
    with launched(model, speculative_config, *flags, *address) as process:
        wait_for(url, process)
        yield url
