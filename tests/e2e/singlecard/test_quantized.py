"""Quantized checkpoints on the CPU, against transformers on the weights that they stand for."""

import pytest
from vllm import SamplingParams

from tests import quantized
from tests.e2e import counting, oracle
from tests.e2e.engines import (
    acceptance,
    cpu_only,
    defaults,
    details,
    engine,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.e2e.trained_heads import plain
from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli

pytestmark = cpu_only
PROMPTS = tiny_prompts([1, 17, 70])
WITH_EXPERTS = "W8A8", "W4A16", "GPTQ, activation order", "AWQ", "FP8 by block", "MXFP4"
WITH_EXPERTS += ("NVFP4, ModelOpt's",)


def check_scores(floats, results, is_narrow, tolerance=0.03):
    """Inputs are rounded to 8 bits for 4-bit weights. Such an error may swap a token's experts."""
    errors = oracle.score_errors(floats, results)
    assert errors.quantile(0.95) < tolerance if is_narrow else errors.max() < 0.001


def check_speculation_changes_nothing(llm):
    """Returns the results of greedy decoding."""
    for params in (SamplingParams(seed=1, max_tokens=12, logprobs=3), greedy(12, logprobs=5)):
        results = generate(llm, PROMPTS, params)
        assert details(results) == details(generate(llm, PROMPTS, plain(params)))
    return results


@pytest.mark.parametrize(
    ("kind", "shape"),
    [*((it, "DENSE") for it in quantized.WRITERS), *((it, "EXPERTS") for it in WITH_EXPERTS)],
)
def test_a_format_agrees_with_transformers_stays_narrow_and_drafts_for_itself(
    kind, shape, tmp_path
):
    model, floats = quantized.make(tmp_path, kind, getattr(quantized, shape))
    with tiny_engine(model, speculative_config=volley(model, draft_weights="original")) as llm:
        results = check_speculation_changes_nothing(llm)
        assert acceptance(llm) > 0.99
        ((bits, draft_bits),) = llm.collective_rpc("bits_a_weight")
    is_narrow = "8" not in kind
    check_scores(floats, results, is_narrow)
    # Each of NVFP4's groups is padded to twice its size, and has a scale of 32 bits.
    assert bits == draft_bits <= (10.5 if "NVFP4" in kind else 5 if is_narrow else 8.5)


AT_LOAD = {
    "8 bits": ({"quantization": "int8_per_channel_weight_only"}, 8.5, 0.02),
    "4 bits": (
        {"quantization_config": dict.fromkeys(("linear", "moe"), "int4_per_group_32")},
        4.5,
        0.2,
    ),
}


@pytest.mark.parametrize("shape", ["DENSE", "EXPERTS"])
@pytest.mark.parametrize("width", AT_LOAD)
def test_flags_quantize_a_checkpoint_of_floats_with_its_head(width, shape, tmp_path):
    flags, most_bits, most_error = AT_LOAD[width]
    model = make_tiny(tmp_path, **getattr(quantized, shape), tie_word_embeddings=shape == "DENSE")
    with tiny_engine(model, speculative_config=defaults(model), dtype="bfloat16", **flags) as llm:
        results = check_speculation_changes_nothing(llm)
        assert llm.collective_rpc("head_formats") == [["int8", "fine_int8"]]
        assert llm.collective_rpc("bits_a_weight")[0][0] <= most_bits
        with pytest.raises(Exception, match="does not support saving quantized weights"):
            llm.collective_rpc("save_sharded_state", kwargs={"path": str(tmp_path / "saved")})
    assert oracle.score_errors(model, results).median() < most_error


@pytest.mark.parametrize(("width", "shape"), [("4 bits", "EXPERTS"), ("8 bits", "DENSE")])
def test_a_saved_model_gives_the_bits_of_one_that_is_quantized_at_load(width, shape, tmp_path):
    config = getattr(quantized, shape) | {"tie_word_embeddings": shape == "DENSE"}
    model, saved = add_tokenizer(make_tiny(tmp_path / "model", **config)), tmp_path / "saved"
    command = ["quantize", model, "--bits", width[0], "--out", str(saved)]
    assert cli.main(command) == 0
    assert cli.main(command) == 1  # It is never overwritten.
    found = []
    for path, flags in (model, AT_LOAD[width][0]), (str(saved), {}):
        with engine(path, dtype="bfloat16", **flags) as llm:
            found.append(details(generate(llm, PROMPTS, greedy(8, logprobs=5))))
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash"])
def test_a_head_drafts_for_a_target_that_is_quantized_at_load(kind, tmp_path):
    (target, spec), (prompts, answers) = (
        counting.make(kind, tmp_path),
        counting.prompts_and_answers(),
    )
    spec |= {
        "quantization": "int8_per_channel_weight_only",
        "speculator_options": {"adaptive": False},
    }
    with tiny_engine(target, speculative_config=spec, **AT_LOAD["8 bits"][0]) as llm:
        assert tokens_of(generate(llm, prompts[:6], greedy(28))) == answers[:6]
        assert acceptance(llm) > 0.7
