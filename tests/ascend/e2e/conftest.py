"""These run on an NPU, or on the stand-in when `tests/ascend/test_stand_in.py` starts them."""

import multiprocessing
import os

import pytest

from tests.ascend.e2e import cpu_peer
from tests.e2e.conftest import _worker_imported  # noqa: F401

STAND_IN = os.environ.get("STAND_IN_BUILD")
stand_in_only = pytest.mark.skipif(not STAND_IN, reason="only the stand-in can count or fake this")


@pytest.fixture(scope="session")
def check():
    with cpu_peer.started() as check:
        yield check


@pytest.fixture
def with_ascend_c(monkeypatch):
    """On the stand-in, engines otherwise run as after an install without CANN."""
    from vllm_volley.ops import ascend

    if STAND_IN:
        monkeypatch.setattr(ascend, "__path__", [*ascend.__path__, STAND_IN])


def in_a_child(function, *args):
    """A process that has opened the device could not fork engines afterwards."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0
