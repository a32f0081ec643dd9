"""A real `vllm serve`."""

import contextlib
import json
import os
import signal
import subprocess

from vllm.entrypoints.cli.main import main

from tests.e2e.engines import ON_CPU, SHARE
from tests.forks import Forked
from tests.serving import VLLM, local_address, wait_for


@contextlib.contextmanager
def launched(model, speculative_config, *flags, prefix=(), is_forked=ON_CPU, **variables):
    """Yields the process, which leads a session of its own. `prefix` is a command to run it in."""
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in SHARE.items())
    flags += ("--max-num-seqs", "4")
    if speculative_config:
        flags += ("--speculative-config", json.dumps(speculative_config))
    if is_forked and not prefix:
        process = Forked(main, ["vllm", "serve", model, *flags], variables)
    else:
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
def server(model, speculative_config, *flags, **variables):
    """Yields its URL."""
    url, address = local_address()
    with launched(model, speculative_config, *flags, *address, **variables) as process:
        wait_for(url, process)
        yield url
