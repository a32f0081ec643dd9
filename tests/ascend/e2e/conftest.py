"""These run on an NPU, or on the simulated one when `../test_simulated_npu.py` starts them."""

import multiprocessing
import os

import pytest

from tests.ascend.e2e import cpu_peer
from tests.e2e.conftest import _worker_imported  # noqa: F401

SIMULATED_NPU = os.environ.get("SIMULATED_NPU_BUILD")
simulated_npu_only = pytest.mark.skipif(
    not SIMULATED_NPU, reason="only the simulated NPU can count or fake this"
)


@pytest.fixture(scope="session")
def check():
    with cpu_peer.started() as check:
        yield check


@pytest.fixture
def with_ascend_c(monkeypatch):
    """On the simulated NPU, engines otherwise run as after an install without CANN."""
    from vllm_volley.ops import ascend

    if SIMULATED_NPU:
        monkeypatch.setattr(ascend, "__path__", [*ascend.__path__, SIMULATED_NPU])


def in_a_child(function, *args):
    """A process that has opened the device could not fork engines afterwards."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0
