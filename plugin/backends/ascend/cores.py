"""Gives each worker cores of its own, near its NPU, so that it stays on one memory node."""

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping
from glob import glob

from ...runtime import logger

# In --additional-config, as for vllm-ascend.
SWITCH = "enable_cpu_binding"
# A worker's own thread, and the two with which torch_npu queues and releases its work.
FEWEST_CORES = 3


def nearest_cores(topology: str) -> dict[int, list[int]]:
    """By device, from the last column of `npu-smi info -t topo`. An Atlas A3 prints none."""
    rows = re.findall(r"(?m)^NPU(\d+)\s.*\s(\d[\d,-]*)\s*$", topology)
    spans = {int(device): [it.split("-") for it in cores.split(",")] for device, cores in rows}
    return {
        device: [core for span in own for core in range(int(span[0]), int(span[-1]) + 1)]
        for device, own in spans.items()
    }


def share_of(device: int, nearest: Mapping[int, list[int]], allowed: set[int]) -> list[int]:
    """Devices with the same nearest cores divide them, whichever engines those serve."""
    peers = sorted(it for it, cores in nearest.items() if cores == nearest[device])
    cores = sorted(allowed.intersection(nearest[device]))
    size = len(cores) // len(peers)
    return cores[peers.index(device) * size :][:size]


def bind(device: int) -> None:
    """device: its number on the machine."""
    allowed, topology = os.sched_getaffinity(0), ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        topology = subprocess.check_output(["npu-smi", "info", "-t", "topo"], text=True, timeout=60)
    if device not in (nearest := nearest_cores(topology)):
        count = max(len(glob("/dev/davinci[0-9]*")), device + 1)
        nearest = dict.fromkeys(range(count), sorted(allowed))
    if len(cores := share_of(device, nearest, allowed)) < FEWEST_CORES:
        return
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # It has ended since.
            os.sched_setaffinity(int(thread), cores)
    logger.info("NPU %d has the %d cores from %d to %d.", device, len(cores), cores[0], cores[-1])
