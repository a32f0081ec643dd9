"""Engines on the Ascend backend, against the CPU backend."""

import contextlib

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests import respelled
from tests.ascend.e2e import variants
from tests.ascend.e2e.conftest import SIMULATED_NPU, simulated_npu_only
from tests.e2e import counting, drafting, known_text, scripted, trained_heads
from tests.e2e.engines import (
    acceptance,
    engine,
    generate,
    generate_together,
    greedy,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.e2e.multicard.cluster import cluster
from tests.e2e.test_doctor import volley as volley_command
from tests.models import DEEPSEEK, add_characters, add_tokenizer, make_speaking, make_tiny

pytestmark = pytest.mark.timeout(300)

K = drafting.K
# Blocks hold 128 tokens. One answer crosses into a second, and one reaches the end of the context.
PROMPTS = tiny_prompts([1, 17, 70, 120, 130, 244])
COUNT = 12
ON_NPU = {
    "dtype": "float16",
    "block_size": None,
    "worker_extension_cls": "tests.ascend.e2e.spy.NpuSpy",
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [2, 6]},
    "kv_cache_memory_bytes": 1 << 25,
}
# For each drafter, what a decoding step takes: its waits for the device, and its graph updates.
# Under async scheduling, one wait is for the number of drafts that the last step rejected.
STEPS = {
    None: (0, 1),
    "sequential": (2, 1 + K),
    "pard": (1, 2),
    "p-eagle": (1, 2),
    "pard-2": (1, 2),
}
# Interleaved rotary pairs, a window in two layers of three, and heads of a size other than 128.
WINDOWED = {"model_type": "cohere2", "logit_scale": 1.0, "hidden_size": 192, "head_dim": 96}
WINDOWED |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 20}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# Neither its 6 heads nor half of them are a power of two.
EXPERTS = DEEPSEEK | {"num_attention_heads": 6, "num_key_value_heads": 6}


def npu_engine(model, **arguments):
    return engine(model, **{"skip_tokenizer_init": True} | ON_NPU | arguments)


def answers(llm):
    return tokens_of(generate(llm, PROMPTS, greedy(COUNT)))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_speaking(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize("kind", STEPS)
def test_graphs_give_the_cpus_answers_with_the_fewest_waits_and_updates(
    kind, target, check, tmp_path, with_ascend_c
):
    drafter = kind and drafting.KINDS[kind](tmp_path, target)
    with npu_engine(target, speculative_config=kind and volley(drafter.path)) as llm:
        assert llm.collective_rpc("kernel_problems") == [[]]
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        first = answers(llm)
        check(target, PROMPTS, first)
        if SIMULATED_NPU:
            llm.collective_rpc("count_steps")
            generate(llm, PROMPTS[:5], greedy(COUNT))
            (steps,) = llm.collective_rpc("counted_steps")
            decoding = [tuple(counts) for is_decoding, *counts in steps if is_decoding]
            assert len(decoding) > 2
            # The first may follow a step with no drafts, and the last may have no use for any.
            assert set(decoding[1:-1]) == {STEPS[kind]}
            assert max(waits for _, waits, _ in steps) == STEPS[kind][0]
        if kind:
            _, steps = drafting.watch(llm, PROMPTS, greedy(COUNT), first)
            guesses = sum(len(guesses) for *_, guesses in steps)
            # In half precision a near tie can go either way.
            assert len(drafting.wrong_drafts(drafter, steps)) < 0.1 * guesses


@pytest.mark.parametrize("kind", ["pard", pytest.param("sequential", marks=pytest.mark.long)])
def test_a_drafter_with_another_tokenizer_runs_in_graphs(kind, check, tmp_path):
    target, drafter, other = respelled.pair(tmp_path, drafting.KINDS[kind])
    with npu_engine(target, speculative_config=volley(other), skip_tokenizer_init=False) as llm:
        results, steps = drafting.watch(llm, PROMPTS[:4], greedy(COUNT))
    check(target, PROMPTS[:4], tokens_of(results))
    assert len(drafting.wrong_drafts(drafter, steps)) < 0.1 * sum(len(it) for *_, it in steps)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(it, marks=[pytest.mark.long] * (it in ("eagle", "mtp_modules", "dflash2")))
        for it in trained_heads.KINDS
    ],
)
def test_a_good_head_keeps_the_text_while_k_changes_with_one_wait_a_step(
    kind, tmp_path, monkeypatch
):
    script, (target, spec) = scripted.use(monkeypatch, tmp_path), counting.make(kind, tmp_path)
    graphs = {"decode_cudagraph_capture_request_sizes": [4]}
    with npu_engine(target, speculative_config=spec, compilation_config=graphs) as llm:
        script(9, 9, 0, 2, scripted.MIXED)
        trained_heads.check_text_and_acceptance(llm, count=3, length=12)
        if SIMULATED_NPU:
            script(2)
            llm.collective_rpc("count_steps")
            generate(llm, PROMPTS[:2], greedy(5))
            (steps,) = llm.collective_rpc("counted_steps")
            assert max(waits for _, waits, _ in steps[1:]) == 1
            ((captured, planned),) = llm.collective_rpc("graphs_captured_and_planned")
            assert captured <= planned


def test_the_default_options_give_the_cpus_answers_as_k_changes(
    target, check, tmp_path, monkeypatch
):
    scripted.use(monkeypatch, tmp_path)(0, 0, 0, K, 2, 0, 0, 1, K)
    spec = volley(make_tiny(tmp_path, **drafting.PARD), adaptive=True, copy_repeats=True)
    with npu_engine(target, speculative_config=spec, compilation_config={}) as llm:
        check(target, PROMPTS, answers(llm))
        assert acceptance(llm) > 0.05
        if SIMULATED_NPU:
            ((captured, planned),) = llm.collective_rpc("graphs_captured_and_planned")
            assert 0.8 * planned <= captured <= planned


def test_windows_interleaved_rotary_and_other_head_sizes_give_the_cpus_answers(
    check, tmp_path_factory
):
    model = make_tiny(tmp_path_factory.mktemp("windowed"), **WINDOWED)
    drafter = make_tiny(tmp_path_factory.mktemp("drafter"), **drafting.PARD, head_dim=256)
    with npu_engine(model, speculative_config=volley(drafter)) as llm:
        check(model, PROMPTS, answers(llm))


@simulated_npu_only
def test_a_missed_update_a_stale_pointer_or_an_inexact_length_changes_the_answers(
    target, check, tmp_path
):
    spec = volley(make_tiny(tmp_path, **drafting.PARD))
    with npu_engine(target, speculative_config=spec, enable_prefix_caching=False) as llm:
        assert llm.collective_rpc("kernel_problems") == [["batch_memcpy", "lay_out_draft"]]
        faults = None, "missed update", "stale pointer", "the scheduler's lengths"
        harmless = []
        for seed, fault in enumerate(faults):
            # New prompts each time, or a reused block could still hold the right keys.
            prompts = tiny_prompts([1, 5, 17, 30], seed)
            llm.collective_rpc("spoil_graphs", args=(fault,))
            found = tokens_of(generate(llm, prompts, greedy(COUNT)))
            with contextlib.suppress(AssertionError):
                check(target, prompts, found)
                harmless.append(fault)
        assert harmless == [None]


def test_eager_synchronous_mode_profiles_its_memory_and_reuses_a_cached_prefix(target, check):
    settings = {"enforce_eager": True, "async_scheduling": False, "kv_cache_memory_bytes": None}
    with npu_engine(target, speculative_config=volley(None), **settings) as llm:
        answers(llm)
        results = generate(llm, PROMPTS, greedy(COUNT))
        assert results[-1].num_cached_tokens == 128
        check(target, PROMPTS, tokens_of(results))


@pytest.mark.parametrize("layout", [(1, 2, False), (2, 1, True)], ids=str)
def test_experts_and_latent_attention_on_two_devices_give_the_cpus_answers(
    layout, check, tmp_path_factory
):
    model = make_tiny(tmp_path_factory.getbasetemp() / "deepseek", **EXPERTS)
    drafter = make_tiny(tmp_path_factory.mktemp("drafter"), **drafting.PARD)
    prompts = PROMPTS[1:4]  # The ranks get different amounts of work, so one ends up idle.
    with (
        variants.recorded() as used,
        cluster(model, layout, speculative_config=volley(drafter), **ON_NPU) as run,
    ):
        check(model, prompts, run(*((it, greedy(COUNT), rank) for rank, it in enumerate(prompts))))
    if layout[1] == 1:
        return

    # The doctor, given the same models, must try all that this engine called.
    with variants.recorded() as tried:
        models = add_tokenizer(model), "--draft", add_tokenizer(drafter)
        result = volley_command("doctor", *models, "-tp", "2")
    assert result.returncode == 0, result.stdout
    assert "HCCL on 2 devices, eagerly and in a graph; matches" in result.stdout
    if SIMULATED_NPU:
        assert len({name for name, *_ in used}) == 12
        assert not used - tried


def test_a_prompt_attends_to_expanded_keys_beside_requests_that_decode(check, tmp_path):
    # In bfloat16 a router's near tie may swap an expert, so each row takes them all.
    model = make_tiny(
        tmp_path, **EXPERTS | {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    )
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 200}
    # The second ends in the next step, where the first decodes, and the others begin.
    prompts = tiny_prompts([160, 230, 20, 3], seed=1)
    with variants.recorded() as used, npu_engine(model, **settings) as llm:
        found = tokens_of(generate_together(llm, prompts, greedy(COUNT)))
    check(model, prompts, found, in_bfloat16=True)
    assert not SIMULATED_NPU or any("fused_infer" in it[0] and it[1] == 128 for it in used)


@pytest.mark.parametrize("rule", ["rejection", "typical"])
def test_every_sampling_option_runs_under_speculation(rule, target, tmp_path):
    options = [
        {"top_k": 1, "logprobs": 2, "prompt_logprobs": 1},
        {"top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"allowed_token_ids": [3, 4, 5], "logit_bias": {3: 2}, "logprob_token_ids": [7, 8]},
        {"bad_words": ["a", "b"], "min_tokens": 4},
        {"structured_outputs": StructuredOutputsParams(regex="[0-9]{9}")},
    ]
    params = [SamplingParams(max_tokens=6, seed=1, **settings) for settings in options]
    spec = volley(make_tiny(tmp_path, noise=0.005), 2, acceptance=rule)
    settings = {"skip_tokenizer_init": False, "dtype": "bfloat16", "enforce_eager": True}
    with npu_engine(target, speculative_config=spec, **settings) as llm:
        top, _, allowed, worded, digits = (
            result.outputs[0] for result in generate(llm, PROMPTS[:5], params)
        )
        assert acceptance(llm) > 0
    assert {
        score[token].rank for score, token in zip(top.logprobs, top.token_ids, strict=True)
    } == {1}
    assert set(allowed.token_ids) <= {3, 4, 5}
    assert all({7, 8} < set(score) for score in allowed.logprobs)
    assert not set(worded.text) & {"a", "b"}
    assert digits.text.isdigit()


@pytest.mark.parametrize("kind", ["pard", pytest.param("dflash", marks=pytest.mark.long)])
def test_sources_run_past_k_under_async_scheduling_and_add_no_wait(kind, tmp_path, monkeypatch):
    script, (target, spec) = scripted.use(monkeypatch, tmp_path), counting.make(kind, tmp_path)
    script(2, 2, 0)
    settings = {"skip_tokenizer_init": False, "max_num_batched_tokens": 128}
    settings["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [4]}
    with npu_engine(add_characters(target), speculative_config=spec, **settings) as llm:
        assert known_text.check(llm) > 20
        if SIMULATED_NPU:
            llm.collective_rpc("count_steps")
            generate(llm, counting.prompts_and_answers()[0][:1], greedy(40))
            assert max(waits for _, waits, _ in llm.collective_rpc("counted_steps")[0][1:]) == 1
