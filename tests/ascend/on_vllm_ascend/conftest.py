"""These run beside vllm-ascend: on an NPU, or on the simulated one for `../test_vllm_ascend.py`."""

import os

import pytest
import torch_npu

from tests.ascend.e2e.conftest import SIMULATED_NPU
from tests.e2e.conftest import start_engines_quickly


@pytest.fixture(scope="session", autouse=True)
def _worker_imported(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("cwd"))  # The vendor writes `runtime/config` there.
    start_engines_quickly()
    import vllm_volley.backends.vllm_ascend.worker  # noqa: F401

    if SIMULATED_NPU:  # The vendor shrinks its warm-up unless 16 GiB are free.
        torch_npu.device.capacity.value = 17 << 30
