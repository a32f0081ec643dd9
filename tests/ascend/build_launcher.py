"""Has the real triton-ascend generate, compile and load the launcher of one of Volley's kernels."""

import os
import sys
from types import SimpleNamespace

import torch
import torch_npu  # noqa: F401
import triton
from triton.backends.ascend import driver

from tests.ascend.lowered import compiler
from vllm_volley.ops.ascend.triton_memcpy import _batch_memcpy

os.environ["ASCEND_HOME_PATH"] = sys.argv[1]  # Any sooner, torch_npu would want all of CANN there.
# These two would ask the device.
driver.NPUUtils = lambda: SimpleNamespace(get_aivector_core_num=lambda: 40)
triton.runtime.driver.set_active(driver.NPUDriver())

lowered = compiler.lower(_batch_memcpy, *torch.zeros(3, 1, dtype=torch.int64), 32768, 8)
metadata = SimpleNamespace(**lowered.metadata, target=compiler.TARGET)
print(driver.NPULauncher(lowered.source, metadata).launch)
