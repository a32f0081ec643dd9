"""Each implementation that the backend may launch, on the common cases."""

from types import SimpleNamespace

import pytest
import torch

from tests.ascend.e2e.conftest import SIMULATED_NPU, in_a_child, simulated_npu_only
from tests.kernels import cases
from vllm_volley import ops
from vllm_volley.ops import ascend


def check_cases(problems_expected, chosen):
    implementations, problems = ascend.load(torch.device("npu"))
    assert len(problems) == problems_expected, problems
    cases.check(chosen, SimpleNamespace(**implementations), "npu")


def test_the_ascend_c_kernels_pass_through_their_binding(with_ascend_c):
    in_a_child(check_cases, 0, [case for case in cases.CASES if case.func in cases.IN_ASCEND_C])


def test_the_triton_kernels_pass(monkeypatch):
    monkeypatch.setattr(ascend, "find_spec", lambda _: None)
    # `tests/kernels` puts the same source of `verify` through the interpreter on the slow ones.
    quick = [it for it in cases.CASES if it.func in cases.IN_ASCEND_C or it.args[0] < 2000]
    in_a_child(check_cases, 2, quick if SIMULATED_NPU else cases.CASES + cases.LARGE)


@simulated_npu_only
@pytest.mark.parametrize("name", ["batch_memcpy", "lay_out_draft"])
def test_a_compiled_kernel_that_is_wrong_on_the_device_gives_way(name, monkeypatch):
    def compiled(wanted):
        def implementation(*arguments):
            arguments = device.on_cpu(arguments)
            if wanted == name == "batch_memcpy":
                arguments[2][0] -= 1  # It drops one byte.
            getattr(ops, wanted).reference(*arguments)
            if wanted == name == "lay_out_draft":
                arguments[3][-1] += 1  # It misplaces one slot.

        return implementation

    from torch_npu import device

    monkeypatch.setattr(ascend, "_compiled", compiled)
    implementations, problems = ascend.load(torch.device("npu"))
    assert problems == {name: "it does not match its reference on this device"}
    assert "triton" in implementations[name].__module__
