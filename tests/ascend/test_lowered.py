"""Every Triton kernel of the Ascend path, as triton-ascend lowers it. See `lowered/`."""

import pytest
import torch
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from tests.ascend import builds
from tests.ascend.lowered import cases
from tests.kernels.builds import python
from vllm_volley.backends.base.host_kernels import rejection

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def report(folder, simulated_npu, triton_ascend, suite):
    variables = builds.with_triton_ascend(simulated_npu, triton_ascend)
    result = python("import tests.ascend.lowered.__main__", folder / "lowered.pt", **variables)
    assert result.returncode == 0, result.stderr
    return torch.load(folder / "lowered.pt", weights_only=False)


@pytest.mark.parametrize("name", cases.CASES)
def test_vllms_kernels_stay_inside_their_tensors_and_give_what_their_implementations_give(
    name, report
):
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    for seed in cases.SEEDS:
        actual = report["vllm"][name, seed]
        assert not isinstance(actual, str), actual
        torch.testing.assert_close(actual, cases.run(name, seed), atol=1e-5, rtol=1e-5)


def test_the_rejection_test_draws_the_numbers_that_it_draws_on_other_devices(report):
    seeds, positions, numbers = zip(*report["draws"], strict=True)
    assert list(numbers) == list(map(rejection._uniform, seeds, positions))


def test_volleys_kernels_stay_inside_their_tensors_and_match_their_references(report):
    assert report["ops"] is None


def test_the_check_catches_the_kernels_that_the_backend_replaces(report):
    unreplaced = report["unreplaced"]
    assert unreplaced["grammar"].startswith("UnsafeAccess: _apply_grammar_bitmask_kernel")
    assert unreplaced["block_tables"].startswith("UnsafeAccess: _compute_slot_mappings_kernel")


def test_every_kernel_that_an_engine_launched_has_a_case(report):
    launched = {name for name, _ in report["engine"]}
    expected = "_lay_out_draft", "_decide", "_apply_grammar", "_rejection_kernel"
    assert {name.rpartition(".")[2] for name in launched} > set(expected)
    assert not launched - set(report["lowered"])


def test_every_variant_passes_ascends_compiler(report):
    assert not report["refused"]
    assert not {launch: errors for launch, errors in report["engine"].items() if errors}
    assert "overflow" in str(report["oversized"])  # The penalties, at vLLM's own block size.


def test_no_maximum_with_an_index_is_folded_over_the_vocabularys_blocks(report):
    """vllm-ascend found that wrong on the device, and takes such kernels out of the folding."""
    found = {name for name, codes in report["lowered"].items() if "with_index" in "".join(codes)}
    one_program_a_request = "_rejection_kernel", "_insert_resampled_kernel"
    found = {name for name in found if not name.endswith(one_program_a_request)}
    variants = [dict(variant) for name, variant in report["engine"] if name in found]
    assert len(found) == 1
    assert {it.get("has_auto_blockify_blacklist_op") for it in variants} == {True}
