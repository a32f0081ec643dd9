"""The real vllm-ascend on the simulated NPU, with Volley on top."""

import pytest

from tests.ascend import builds


@pytest.mark.timeout(1500)
def test_its_suite_passes_on_the_simulated_npu(real, tmp_path):
    """In a folder of its own, since other tests judge each kernel that is recorded in theirs."""
    variables = builds.simulated_npu(tmp_path, real)
    variables = builds.with_vllm_ascend(variables, builds.install("vllm-ascend"), tmp_path)
    builds.check_all_passed(builds.run_suite("on_vllm_ascend", variables))
