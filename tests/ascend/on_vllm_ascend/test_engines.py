"""The vendor's platform, runner and attention, with Volley's drafts and without."""

import shutil

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from tests import respelled
from tests.ascend.e2e.conftest import SIMULATED_NPU, simulated_npu_only
from tests.e2e import counting, drafting, known_text, scripted, trained_heads
from tests.e2e.engines import counter, engine, generate, greedy, tiny_engine, tokens_of, volley
from tests.models import add_characters

pytestmark = pytest.mark.timeout(400)

K, LENGTH = 4, 14
# Three requests in graphs of four, so that one only pads.
PROMPTS = counting.prompts_and_answers()[0][:3]
SEEDED = [SamplingParams(temperature=1, seed=i, max_tokens=LENGTH) for i in range(len(PROMPTS))]
GRAPHS = {"decode_cudagraph_capture_request_sizes": [4]}
if SIMULATED_NPU:  # It has none of Huawei's compilers.
    GRAPHS |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
ON_VENDOR = {
    "dtype": "float16",
    "block_size": None,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "worker_extension_cls": "tests.ascend.on_vllm_ascend.spy.VendorSpy",
    "compilation_config": GRAPHS,
    "kv_cache_memory_bytes": 1 << 25,
    "kernel_config": {"enable_jit_warmup": False},
}
IN_PIECES = GRAPHS | {"cudagraph_mode": "FULL_AND_PIECEWISE", "use_breakable_cudagraph": True}
IN_PIECES |= {"prefill_cudagraph_capture_token_sizes": [48]}
# What a decoding step takes at K = 4: its waits for the device, and its graph updates. The
# vendor's runner has one of each.
STEPS = {
    "sequential": (2, 1 + K),
    "pard": (1, 2),
    "pard2": (1, 2),
    "eagle3": (1, 3),
    "dflash": (3, 2),
}
SMALL_SHARE = {"gpu_memory_utilization": 0.02}
OTHERS = "p_eagle", "mlp", "n_gram", "suffix", "eagle", "dflash2", "dspark"


def vendor_engine(model, **arguments):
    return tiny_engine(model, **ON_VENDOR | arguments)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    counting.with_synonyms(counting.speaker()).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(target):
    """The greedy and the seeded text of an engine that does not ask for Volley."""
    with vendor_engine(target) as llm:
        (modules,) = llm.collective_rpc("classes")
        assert {it.partition(".")[0] for it in modules} == {"vllm_ascend"}
        assert llm.llm_engine.vllm_config.scheduler_config.scheduler_cls is None
        texts = [tokens_of(generate(llm, PROMPTS, it)) for it in (greedy(LENGTH), SEEDED)]
    assert texts[0] != texts[1]
    return texts


def speculation(kind, folder, **options):
    _, spec = counting.make(kind, folder)
    return spec | {"num_speculative_tokens": K, "speculator_options": options}


def greedy_acceptance(llm, expected):
    before = trained_heads.drafts(llm)
    assert tokens_of(generate(llm, PROMPTS, greedy(LENGTH))) == expected
    return np.divide(*trained_heads.drafts(llm) - before)


@pytest.mark.parametrize(
    "kind", [*STEPS, *(pytest.param(it, marks=pytest.mark.long) for it in OTHERS)]
)
def test_a_drafter_keeps_the_vendors_text_in_its_graphs_while_k_changes(
    kind, target, plain, tmp_path, monkeypatch
):
    script = scripted.use(monkeypatch, tmp_path)
    script(K, K, 0, 2, scripted.MIXED, K, 0, 0, 2)
    # A parallel drafter would also copy repeats, which could hide drafts that are wrong.
    spec = speculation(kind, tmp_path, copy_repeats=False)
    with vendor_engine(target, speculative_config=spec) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        assert tokens_of(generate(llm, PROMPTS, SEEDED)) == plain[1]
        accepted = greedy_acceptance(llm, plain[0])
        assert accepted > 0.7 or kind in ("n_gram", "suffix")
        if SIMULATED_NPU and kind in STEPS:
            script(K)
            llm.collective_rpc("count_steps")
            generate(llm, PROMPTS, greedy(5))
            (steps,) = llm.collective_rpc("counted_steps")
            most = np.max([counts for is_decoding, *counts in steps if is_decoding], 0)
            assert tuple(most) == STEPS[kind]
            assert counter(llm, "volley_num_drafts") == K


@simulated_npu_only
def test_a_missed_update_of_lengths_spoils_the_drafts(target, tmp_path):
    drafter = drafting.KINDS["pard"](tmp_path, target)
    with vendor_engine(target, speculative_config=volley(drafter.path)) as llm:
        for is_missed in False, True:
            llm.collective_rpc("miss_the_drafters_updates", args=(is_missed,))
            _, steps = drafting.watch(llm, PROMPTS, greedy(4))
            guesses = sum(len(guesses) for *_, guesses in steps)
            assert (len(drafting.wrong_drafts(drafter, steps)) > 0.2 * guesses) == is_missed


def test_the_vendors_scheduler_and_a_connector_keep_working_with_each_requests_switch(
    target, plain, tmp_path, monkeypatch
):
    scripted.use(monkeypatch, tmp_path)(K, 2)
    settings = {
        "speculative_config": speculation("sequential", tmp_path),
        "additional_config": {"scheduler_config": {"recompute_scheduler_enable": True}},
        "kv_transfer_config": {
            "kv_connector": "NothingStored",
            "kv_connector_module_path": "tests.ascend.on_vllm_ascend.spy",
            "kv_role": "kv_consumer",
        },
    }
    with vendor_engine(target, **settings) as llm:
        base = llm.llm_engine.vllm_config.speculative_config.volley_base_scheduler
        assert base == "vllm_ascend.core.recompute_scheduler.AsyncRecomputeScheduler"
        with pytest.raises(VLLMValidationError, match='Set it to "on" or "off"'):
            generate(llm, PROMPTS[:1], greedy(2, extra_args={"volley": "no"}))
        results = generate(llm, PROMPTS, greedy(4, extra_args={"volley": "off"}))
        assert tokens_of(results) == [it[:4] for it in plain[0]]
        assert counter(llm, "volley_undrafted_requests") == len(PROMPTS)
        assert not counter(llm, "spec_decode_num_verified_tokens")
        assert greedy_acceptance(llm, plain[0]) > 0.7


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("pard", {"acceptance": "rejection"}, {}),
        ("eagle3", {"acceptance": "typical"}, {"enforce_eager": True}),
        ("sequential", {}, {"tensor_parallel_size": 2}),
        ("pard2", {}, {"async_scheduling": False, "kv_cache_memory_bytes": None, **SMALL_SHARE}),
        ("pard", {}, {"kernel_config": {}, "compilation_config": IN_PIECES}),
    ],
    ids=["rejection", "typical", "two ranks", "profiled", "warmed up, in pieces"],
)
def test_other_settings_keep_the_greedy_text(kind, options, settings, target, plain, tmp_path):
    spec = speculation(kind, tmp_path, adaptive=False, **options)
    with vendor_engine(target, speculative_config=spec, **settings) as llm:
        assert greedy_acceptance(llm, plain[0]) > 0.7
        generate(llm, PROMPTS, SEEDED)


@pytest.mark.long
def test_a_hybrid_drafter_keeps_the_text(target, plain, tmp_path):
    drafter = drafting.hybrid(tmp_path, target)
    with vendor_engine(target, speculative_config=volley(drafter.path)) as llm:
        results, steps = drafting.watch(llm, PROMPTS, greedy(LENGTH))
        assert tokens_of(results) == plain[0]
        assert len(drafting.wrong_drafts(drafter, steps)) < 5


@pytest.mark.long
def test_a_drafter_with_another_tokenizer_keeps_the_text(target, plain, tmp_path):
    own = respelled.add_tokenizer(shutil.copytree(target, tmp_path / "target"))
    other = respelled.shuffled(counting.pard(tmp_path / "pard"), tmp_path / "other")
    with engine(own, speculative_config=volley(other), **ON_VENDOR) as llm:
        assert tokens_of(generate(llm, PROMPTS, SEEDED)) == plain[1]
        assert greedy_acceptance(llm, plain[0]) > 0.7


def test_sources_give_drafts_within_k(tmp_path, monkeypatch):
    scripted.use(monkeypatch, tmp_path)(K, K, 0)
    spec, target = speculation("pard", tmp_path), add_characters(str(tmp_path / "target"))
    with engine(target, speculative_config=spec, **ON_VENDOR) as llm:
        assert known_text.check(llm) == 1 + K
