"""The Ascend backend on the simulated NPU: its e2e suite, then what that run asked for."""

import re

import pytest

from tests.ascend import builds
from tests.kernels.builds import python

pytestmark = pytest.mark.timeout(1500)


def test_the_e2e_suite_passes_on_the_simulated_npu(suite):
    builds.check_all_passed(suite)


def test_the_simulated_npu_runs_on_a_cpu_build_of_the_known_good_torch(simulated_npu):
    result = python("import torch; print(torch.__version__)", **simulated_npu)
    assert result.stdout.strip() == f"{builds.GOOD.torch}.0+cpu"


def test_every_call_and_name_fits_the_real_torch_npu(folder, real, suite, tmp_path):
    result = python(
        "import tests.ascend.replay_calls", folder, **builds.without_cann(tmp_path, real)
    )
    assert result.returncode == 0, result.stderr
    replayed, found = (set(re.findall(f"{it} (.+)", result.stdout)) for it in ("replayed", "found"))
    assert "npu_fused_infer_attention_score" in replayed
    assert replayed == {name for name in found if name.startswith("npu_")}
    assert "matched update" in result.stdout


def test_the_package_alone_does_not_reach_the_simulated_npu():
    result = python("import vllm.plugins as it; it.load_general_plugins()", VOLLEY_BACKEND="ascend")
    assert "cannot start: torch_npu is not installed" in result.stderr
    assert "pip install 'torch-npu" in result.stderr
