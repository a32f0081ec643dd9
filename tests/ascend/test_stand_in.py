"""The Ascend backend with no NPU: its e2e suite on the stand-in, then what that run asked for."""

import os
import re
import subprocess
import sys

import pytest
import torch
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from tests.ascend import builds
from tests.kernels.builds import ROOT, python
from tests.ut import host_kernel_cases

pytestmark = pytest.mark.timeout(1500)

REPLACED = "thinking", "log_probabilities", "top_k_and_top_p", "rejecting"
OURS = "_batch_memcpy", "_lay_out_draft", "_summarise", "_decide"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ascend")


@pytest.fixture(scope="module")
def real(folder):
    return builds.install("npu", folder)


@pytest.fixture(scope="module")
def stand_in(folder, real):
    builds.ascend_c(folder, real)
    return builds.stand_in(folder, real)


@pytest.fixture(scope="module")
def suite(stand_in):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/ascend/e2e"]
    variables = os.environ | stand_in
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def replaced(folder, stand_in):
    path = folder / "replaced.pt"
    result = python("import tests.ascend.replaced_kernels", path, *REPLACED, **stand_in)
    assert result.returncode == 0, result.stderr
    return torch.load(path)


def test_the_e2e_suite_passes_on_the_stand_in(suite):
    assert re.match(r"\d+ passed(, \d+ warnings?)? in", suite.stdout.splitlines()[-1]), suite.stdout


def test_the_replacements_for_the_hosts_kernels_give_what_its_twins_give(replaced):
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    expected = {key: host_kernel_cases.run(*key) for key in replaced}
    assert len(expected) == 3 * len(REPLACED)
    torch.testing.assert_close(replaced, expected, atol=1e-5, rtol=1e-5)


def test_every_variant_that_was_launched_passes_ascends_compiler(folder, stand_in, suite, replaced):
    path = f"{builds.install('triton', folder)}:{stand_in['PYTHONPATH']}"
    variables = stand_in | {"PYTHONPATH": path, "TRITON_INTERPRET": "0"}
    result = python("import tests.ascend.compile_launches", **variables)
    assert result.returncode == 0, result.stderr
    assert not re.findall("^refused.*", result.stdout, re.M)
    passed = set(re.findall(r"^passed \S+\.(\w+)", result.stdout, re.M))
    hosts = "gumbel_sample", "rejection", "ngram_scan", "thinking_budget", "bad_words"
    assert passed > {*OURS, *(f"_{name}_kernel" for name in hosts)}
    assert re.search("oversized:.*overflow", result.stderr)


def test_every_call_and_name_fits_the_real_torch_npu(folder, real, suite, tmp_path):
    result = python(
        "import tests.ascend.replay_calls", folder, **builds.without_cann(tmp_path, real)
    )
    assert result.returncode == 0, result.stderr
    replayed, found = (set(re.findall(f"{it} (.+)", result.stdout)) for it in ("replayed", "found"))
    assert "npu_fused_infer_attention_score" in replayed
    assert replayed == {name for name in found if name.startswith("npu_")}
    assert "matched update" in result.stdout


def test_the_package_alone_does_not_reach_the_stand_in():
    result = python("import vllm.plugins as it; it.load_general_plugins()", VOLLEY_BACKEND="ascend")
    assert "torch_npu is not installed (install 'vllm-volley[ascend]')" in result.stderr
