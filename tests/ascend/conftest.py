"""The builds that the tests without an NPU share, and the one run of the e2e suite on them."""

import pytest

from tests.ascend import builds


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
    return builds.run_suite("e2e", simulated_npu)
