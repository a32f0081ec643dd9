"""The workers on one machine share its cores and memory evenly."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KEY = "volley_workers_on_machine"


def record_workers(config: VllmConfig) -> None:
    """Counts them before the engines start, since vLLM then resets a dense model's DP size to 1."""
    parallel = config.parallel_config
    count = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    config.additional_config = {KEY: count} | config.additional_config


def workers(config: VllmConfig) -> int:
    return config.additional_config[KEY]


def thread_count(num_workers: int) -> int:
    """The user's OMP_NUM_THREADS, otherwise a share of the cores that this process may use."""
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count

    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdigit() and int(wanted) > 0 and OMP_NUM_THREADS_SET_BY_VLLM not in os.environ:
        return int(wanted)
    usable = available_cpu_count()
    return max(1, min(usable, psutil.cpu_count(logical=False) or usable) // num_workers)


def stop_preempting() -> None:
    """Stops this thread, and those that it starts, from preempting others when they wake.

    Otherwise gloo's network thread preempts the sender, and then spins on the sender's lock.
    """
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
