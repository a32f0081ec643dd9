"""The check of CANN, torch_npu and Triton that start-up makes."""

import sys

import pytest
import torch
import torch_npu

from vllm_volley.backends.ascend import stack


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda it: it.setattr(stack, "find_spec", lambda _: None), "torch_npu is not installed"),
        (lambda it: it.setattr(torch_npu, "__version__", "2.10.0"), "2.10.0 does not fit torch"),
        (lambda it: it.setattr(torch.npu.utils, "get_cann_version", str), "CANN is missing"),
        (
            lambda it: it.setattr(torch.npu.utils, "get_cann_version", lambda: "8.3.RC1"),
            "CANN is 8.3.RC1, and 9.1 or later",
        ),
        (lambda it: it.setattr(torch.npu, "device_count", int), "ASCEND_RT_VISIBLE_DEVICES"),
        (
            lambda it: it.delitem(sys.modules["triton.backends"].backends, "ascend"),
            "Triton has no Ascend backend",
        ),
    ],
)
def test_a_missing_or_mismatched_part_is_named(spoil, message, monkeypatch):
    assert stack.problem() is None
    spoil(monkeypatch)
    assert message in stack.problem()
