"""Saves what the host's launchers give with the Ascend backend's replacements, on the stand-in."""

import sys

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401
from vllm.platforms import current_platform

from tests.ut.host_kernel_cases import SEEDS, run

current_platform.register_triton_kernel_overrides()
torch.save({(name, seed): run(name, seed) for name in sys.argv[2:] for seed in SEEDS}, sys.argv[1])
