"""Hybrids, gpt-oss and the text of multimodal models on Ascend, against the CPU backend."""

from functools import partial

import pytest

from tests import families, wrapped_heads
from tests.ascend.e2e.conftest import SIMULATED_NPU
from tests.ascend.e2e.test_engines import npu_engine
from tests.e2e import oracle
from tests.e2e.drafting import watch
from tests.e2e.engines import acceptance, counter, generate, greedy, tiny_prompts, tokens_of, volley
from tests.models import make_tiny

pytestmark = pytest.mark.timeout(400)

K, COUNT = 3, 10
# One is as long as a verification, and one crosses into a second block as it is answered.
PROMPTS = tiny_prompts([1, 1 + K, 123])
SETTINGS = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [4]}}
SETTINGS |= {"max_num_seqs": 4, "max_num_batched_tokens": 160}
# Hits can end inside a block, which is then copied.
CACHING = {"prefix_match_unit": 8, "prefix_cache_retention_interval": None}
DRAFTERS = {
    "Qwen3.5": "itself",
    "LFM2": "itself",
    "Qwen3.5 with experts": "mtp",
    "Qwen3-Next": "mtp",
}


def steered(llm, text, prompts):
    """Drafts are accepted to every length, as far as the answers are transformers' own."""
    answers = [oracle.greedy_tokens(text, prompt, COUNT) for prompt in prompts]
    return watch(llm, prompts, greedy(COUNT), answers)[0]


@pytest.mark.parametrize(
    ("family", "drafter"),
    [*((family, DRAFTERS.get(family)) for family in families.ON_ASCEND), ("Qwen3.5", "dflash")],
)
def test_a_family_gives_the_cpus_answers(family, drafter, check, tmp_path, with_ascend_c):
    # In bfloat16 a router's near tie may swap an expert, so there each row takes them all.
    changes = {"num_experts_per_tok": 4} if drafter == "mtp" else {}
    path, text, arguments = families.make(tmp_path, family, **changes)
    # The operators of Gated DeltaNet work in bfloat16, and so must all of Gemma.
    check = partial(check, in_bfloat16=family.startswith(("Qwen", "Gemma")))
    arguments["dtype"] = "bfloat16" if family == "Gemma 3" else "float16"
    spec = volley(drafter and path + "/", K)
    if drafter == "mtp":
        spec["model"] = families.add_mtp(path)
    elif drafter == "dflash":
        spec["model"] = wrapped_heads.DFlash(1 + K).save(tmp_path, drafter)
    with npu_engine(path, speculative_config=spec, **arguments, **SETTINGS) as llm:
        if drafter == "itself":
            check(path, PROMPTS, tokens_of(generate(llm, PROMPTS, greedy(COUNT))))
            assert acceptance(llm) > 0.8
            llm.collective_rpc("preempt_now_and_then", args=(3,))
        check(path, PROMPTS, tokens_of(steered(llm, text, PROMPTS)))
        assert drafter != "itself" or counter(llm, "num_preemptions")


@pytest.mark.parametrize("name", families.DECODERS_ON_ASCEND)
def test_an_ordinary_decoder_gives_the_cpus_answers(name, check, tmp_path):
    model_type, config = families.DECODERS[name]
    path = make_tiny(tmp_path, model_type, **config)
    with npu_engine(path, enforce_eager=True) as llm:
        check(path, PROMPTS, tokens_of(generate(llm, PROMPTS, greedy(COUNT))))


@pytest.mark.parametrize("form", ["Ascend C", "Triton"])
def test_a_hybrid_needs_batch_memcpy(form, check, tmp_path, request):
    if form == "Ascend C":
        request.getfixturevalue("with_ascend_c")
    path, text, arguments = families.make(tmp_path, "Qwen3.5")
    arguments |= SETTINGS | CACHING | {"enforce_eager": True}

    def run(seed):
        """The second prompt hits the first inside a block, and its answer leaves that block."""
        (prompt,) = tiny_prompts([123], seed)
        generate(llm, [prompt], greedy(1))
        (result,) = steered(llm, text, [prompt])
        assert result.num_cached_tokens == 120
        return [prompt], tokens_of([result])

    with npu_engine(path, speculative_config=volley(None, K), **arguments) as llm:
        if SIMULATED_NPU:
            assert ("batch_memcpy" in llm.collective_rpc("kernel_problems")[0]) == (
                form == "Triton"
            )
        check(path, *run(0), in_bfloat16=True)
        for seed, caller in enumerate(["kv_block_copies", "state_copies"], 1):
            llm.collective_rpc("make_copies_do_nothing", args=(caller,))
            spoiled = run(seed)
            with pytest.raises(AssertionError):
                check(path, *spoiled, in_bfloat16=True)
