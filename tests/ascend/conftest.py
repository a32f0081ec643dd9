"""The builds that the tests without an NPU share, and the one run of the e2e suite on them."""

import os
import subprocess
import sys

import pytest

from tests.ascend import builds
from tests.kernels.builds import ROOT


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ascend")


@pytest.fixture(scope="session")
def real():
    return builds.install("npu")


@pytest.fixture(scope="session")
def triton_ascend():
    return builds.install("triton")


@pytest.fixture(scope="session")
def simulated_npu(folder, real):
    return builds.simulated_npu(folder, real)


@pytest.fixture(scope="session")
def suite(simulated_npu):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/ascend/e2e"]
    variables = os.environ | simulated_npu
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
