"""The doctor's checks of the operators, and the rules of the simulated NPU that they run on."""

import json
import re
from argparse import Namespace
from importlib import import_module

import numpy as np
import pytest
import torch
import torch_npu

from tests.ascend.e2e.conftest import in_a_child, simulated_npu_only
from tests.e2e.test_doctor import volley
from tests.models import add_tokenizer, make_tiny

NPU = "npu:0"
ATTENTION = "npu_fused_infer_attention_score"


def test_the_doctor_with_no_model_finds_every_kernel_and_operator_right():
    result = volley("doctor", "--json")
    assert result.returncode == 0, result.stdout
    findings = json.loads(result.stdout)["findings"]
    right = {it["name"] for it in findings if it["detail"].endswith("; matches its reference")}
    assert right > {"triton", "verify", "lay_out_draft", "batch_memcpy", "top_k_top_p"}
    assert right > {"paged_attention", "norm", "activation", "rotary", "experts"}
    assert right > {"quantized_linear", "quantized_experts", "convolution", "delta_rule"}
    assert right > {"router", "prologue", "expanded_keys"}
    assert {it["ok"] for it in findings if it["name"] == "sampler"} == {True}
    (environment,) = (it["detail"] for it in findings if it["name"] == "environment")
    assert "HCCL_OP_EXPANSION_MODE=" in environment


def check_llamas_variants(target):
    from vllm_volley.cli import ascend_checks

    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 1, "max_model_len": None}
    _, variants = ascend_checks.variants_of(
        Namespace(target=target, draft=None, engine_flags=[], **sizes)
    )
    found = {f"{it.check.__name__} {it.describe()}" for it in variants}
    assert {"activation dtype=bfloat16, size=68", "norm dtype=bfloat16, size=72"} < found
    assert any("heads=3, kv_heads=1, head_size=32" in it for it in found)


def test_the_doctor_finds_the_sizes_of_a_model_that_vllm_takes_from_transformers(tmp_path):
    in_a_child(check_llamas_variants, add_tokenizer(make_tiny(tmp_path)))


def altered(name, **changes):
    """A fault in which the device reads some arguments of one operator differently."""

    def spoil(monkeypatch):
        operator = getattr(torch_npu, name)

        def call(*args, **kwargs):
            changed = {key: it(kwargs[key]) for key, it in changes.items() if key in kwargs}
            return operator(*args, **kwargs | changed)

        monkeypatch.setattr(torch_npu, name, call)

    return spoil


def missed_update(monkeypatch):
    update = torch_npu.npu.NPUGraph.update
    monkeypatch.setattr(torch_npu.npu.NPUGraph, "update", lambda graph, _: update(graph, [{}]))


def expect_failures(wanted, count, message):
    """Of the variants of the checks that `wanted` matches, it matches exactly those that fail."""
    from vllm_volley.backends.ascend.self_tests import variants
    from vllm_volley.cli.op_checks import self_test

    named = {f"{it.check.__name__} {it.describe()}": it for it in variants.typical()}
    named, failures = {name: it for name, it in named.items() if "heads=20" not in name}, {}
    for name, variant in named.items():
        if name.split()[0] == wanted.split()[0]:
            *_, finding = self_test("", "", lambda it=variant: it.run(torch.device(NPU)))
            failures |= {} if finding.ok else {name: finding.detail}
    assert list(failures) == [name for name in named if re.match(wanted, name)][:count], failures
    assert len(failures) == count
    assert all(re.search(message, detail) for detail in failures.values()), failures


DIFFERS = "differs from its reference: .* Greatest absolute difference"
FAULTS = {
    "a window one too wide": (
        altered(ATTENTION, pre_tokens=lambda it: it + 1),
        ("paged_attention .*window=512", 5, DIFFERS),
    ),
    "a window one too narrow": (
        altered(ATTENTION, pre_tokens=lambda it: it - 1),
        ("paged_attention .*window=512", 5, DIFFERS),
    ),
    "a missed update": (missed_update, ("paged_attention .*in_graph", 8, DIFFERS)),
    "the docs' word for rotary pairs": (
        altered("npu_mrope", rotary_mode=lambda it: it.replace("interleave", "interleaved")),
        (
            "rotary .*is_neox=False",
            1,
            r"raised RuntimeError at \w+.py:\d+.*only support half or interleave \(op-plugin: Rope",
        ),
    ),
    "a static offset that is not made up": (
        altered("npu_quant_matmul", bias=lambda it: 0 * it),
        ("quantized_linear .*is_static=True", 1, DIFFERS),
    ),
    "4-bit products that need no bias": (
        altered("npu_grouped_matmul", bias=lambda it: [2 * it[0]]),
        ("quantized_experts .*bits=4", 1, DIFFERS),
    ),
    "a router that never renormalises a softmax": (
        altered("npu_moe_gating_top_k", renorm=lambda it: 0),
        ("router ", 2, f"{DIFFERS}|a sigmoid's scores renormalised"),
    ),
    "a top-k that stops at 1024": (
        altered("npu_top_k_top_p", k=lambda it: it if it is None else it.clamp(max=1024)),
        ("top_k_top_p ", 1, DIFFERS),
    ),
}


@simulated_npu_only
@pytest.mark.parametrize("fault", FAULTS)
def test_the_doctor_names_just_the_variants_that_a_fault_touches(fault, monkeypatch):
    import_module("vllm_volley.backends.ascend.self_tests.variants")  # Once, not in each child.
    spoil, expected = FAULTS[fault]
    spoil(monkeypatch)
    in_a_child(expect_failures, *expected)


def compare_the_sampler():
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    from vllm_volley.backends.base.host_kernels import IMPLEMENTATIONS, sampling
    from vllm_volley.cli import ascend_checks

    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    sampling.DRAFT_SALT += 1  # The simulated NPU runs this in place of the Gumbel kernel.
    launched = set()
    for name, it in IMPLEMENTATIONS.items():
        it.function = lambda *args, name=name, run=it.function, **kwargs: (
            launched.add(name) or run(*args, **kwargs)
        )
    findings = list(ascend_checks._sampler())
    (failure,) = (it for it in findings if not it.ok)
    assert failure.detail.startswith("sampling; differs from its reference")
    # The backend has these two in torch, and the doctor runs them as such.
    missed = {
        name.rpartition(".")[2] for name in IMPLEMENTATIONS.keys() - launched if ".sample." in name
    }
    assert missed <= {"apply_top_k_top_p", "_fill_logprob_token_ids_kernel", "_bincount_kernel"}, (
        missed
    )


@simulated_npu_only
def test_the_doctor_runs_every_kernel_of_the_sampler_and_names_a_wrong_one():
    in_a_child(compare_the_sampler)


def route():
    from torch.utils._python_dispatch import TorchDispatchMode

    from vllm_volley.backends.ascend.router import AscendRouter

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.name())
            return function(*args, **kwargs or {})

    logits, bias = torch.randn(3, 128).to(NPU), torch.rand(128).to(NPU)
    for settings in (True, 1, 1), (True, 8, 4, True, "sigmoid", 2.5, bias):
        router, called = AscendRouter(8, 128, *settings), []
        with Calls():
            router.select_experts(logits, logits)
        assert called == ["npu::npu_moe_gating_top_k"]


def test_routing_takes_one_operator():
    in_a_child(route)


def keep_a_state(takes_float32):
    """Each token adds less than bfloat16 could hold beside the state, and forgets nothing."""
    from vllm_volley.backends.ascend import recurrent
    from vllm_volley.backends.ascend.state_plans import Layout, Plan
    from vllm_volley.ops import ascend

    ascend.install(torch.device(NPU))
    states, key = torch.ones(2, 1, 128, 128).to(NPU), torch.eye(128)[None, :1].bfloat16()
    inputs = [key, key, 2 * key, torch.full((1, 1), 2**-10).bfloat16(), torch.zeros(1, 1)]
    layout = Layout.of(np.array([1]), np.array([1]), 1, 0, NPU)
    plan = Plan(layout, torch.tensor([[1]]).to(NPU), torch.tensor([0]).to(NPU))
    for _ in range(20):
        recurrent._advance(layout.groups[0], [it.to(NPU) for it in inputs], states, plan)
    assert states[1, 0, 0, 0].item() == pytest.approx(2 - (1 - 2**-10) ** 20, abs=1e-5)
    chosen = recurrent._recurrence(torch.float32, states.device)
    assert (chosen is recurrent._recur_fused) == takes_float32


@simulated_npu_only
@pytest.mark.parametrize("takes_float32", [False, True])
def test_a_state_stays_in_float32_whether_or_not_the_operator_takes_it(takes_float32, monkeypatch):
    monkeypatch.setenv("SIMULATED_NPU_FLOAT32_STATES", "1" * takes_float32)
    in_a_child(keep_a_state, takes_float32)


def count_computed_rows():
    from vllm_volley.backends.ascend.experts import AscendExperts, MoEActivation

    product, computed = torch_npu.npu_grouped_matmul, []

    def counting(*args, group_list, **kwargs):
        computed.append(group_list.tolist())
        return product(*args, group_list=group_list, **kwargs)

    torch_npu.npu_grouped_matmul = counting
    x, gate_up, down = (
        torch.ones(shape, device=NPU).half() for shape in ((2, 4), (2, 8, 4), (2, 4, 4))
    )
    layer = Namespace(w13_weight=gate_up, w2_weight=down, expert_map=object())
    layer.activation = MoEActivation.SILU
    experts = torch.tensor([[1, -1, -1], [-1, 1, 0]]).int().to(NPU)
    assert (
        AscendExperts.mix(Namespace(stacks={}), layer, x, torch.ones(2, 3, device=NPU), experts)
        .isfinite()
        .all()
    )
    assert computed == [[1, 2], [1, 2]]


def test_a_rank_computes_only_the_rows_that_chose_its_own_experts():
    in_a_child(count_computed_rows)


def capture_until_the_streams_run_out():
    from vllm_volley.backends.ascend import graphs

    captured, message = [], None
    try:
        while len(captured) <= 2048:
            with graphs.capture(graph := graphs.Graph()):
                pass
            captured.append(graph)
    except RuntimeError as error:
        message = str(error)
    assert len(captured) == 2048
    assert "no stream for another graph. List fewer" in message


@simulated_npu_only
def test_running_out_of_streams_gives_the_fix():
    in_a_child(capture_until_the_streams_run_out)


def replay_two_batches():
    from vllm_volley.backends.ascend import attention, graphs

    query = torch.zeros(1, 1, 64).half().to(NPU)
    cache = torch.arange(128.0).view(1, 128, 1, 1).repeat(1, 1, 1, 64).half().to(NPU)
    table = torch.zeros(1, 1).int().to(NPU)
    batches = [attention.Batch([1], [1], table, None) for _ in range(2)]
    batches[0].attend(query, cache, cache, 1.0)
    with graphs.capture(graph := graphs.Graph()):
        means = [batch.attend(query, cache, cache, 1.0) for batch in batches]
    batches[0].seq_lens[:], batches[1].seq_lens[:] = [5], [9]
    graph.replay()
    assert [round(mean[0, 0, 0].item()) for mean in means] == [2, 4]


def test_each_attention_call_in_a_graph_follows_its_own_lengths():
    in_a_child(replay_two_batches)
