"""The part of the start-up check that imports the stack. `../test_install.py` has the rest."""

import sys
from unittest import mock

import pytest
import torch
import torch_npu  # noqa: F401

from vllm_volley.backends.ascend import stack


def with_cann(monkeypatch, version):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setattr(torch.npu.utils, "get_cann_version", lambda: version)


def without_bisheng(monkeypatch):
    driver = sys.modules["triton.backends"].backends["ascend"].driver
    monkeypatch.setattr(driver, "is_active", bool)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda it: it.setitem(sys.modules, "torch_npu", None), "torch_npu cannot be imported"),
        (lambda it: with_cann(it, "8.3.RC1"), "CANN is 8.3.RC1, and 9.1 or later"),
        (lambda it: it.setattr(torch.npu, "device_count", int), "ASCEND_RT_VISIBLE_DEVICES"),
        (
            lambda it: it.delitem(sys.modules["triton.backends"].backends, "ascend"),
            stack.GET_TRITON[-1],
        ),
        (without_bisheng, stack.SET_ENV),
    ],
)
def test_a_missing_or_mismatched_part_is_named(spoil, message, monkeypatch):
    assert stack.problem() is None
    spoil(monkeypatch)
    assert message in stack.problem()


def test_a_newer_set_starts_with_a_warning(monkeypatch):
    with_cann(monkeypatch, "19.0.0")
    with mock.patch.object(stack, "logger") as logger:
        assert stack.problem() is None
    assert "CANN 19.0.0" in str(logger.warning.call_args)
