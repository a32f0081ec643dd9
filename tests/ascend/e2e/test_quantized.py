"""Quantized checkpoints on the NPU, against transformers on the weights that they stand for."""

from argparse import Namespace

import pytest
from vllm import EngineArgs

from tests import quantized
from tests.ascend.e2e.conftest import in_a_child
from tests.ascend.e2e.test_engines import npu_engine
from tests.e2e import counting, oracle
from tests.e2e.engines import acceptance, generate, greedy, tiny_prompts, tokens_of, volley
from tests.models import make_tiny

pytestmark = pytest.mark.timeout(300)

PROMPTS = tiny_prompts([1, 17, 70])
TWO_RANKS = {"tensor_parallel_size": 2}
STATIC_THEN_DYNAMIC = {"down_proj": "W8A8_DYNAMIC", "": "W8A8"}
# The shape of the model, ModelSlim's schemes or another tool's, and the engine's arguments.
CASES = {
    "static, with shifted norms": ("DENSE", STATIC_THEN_DYNAMIC, TWO_RANKS),
    "static, by the flag": ("DENSE", {"": "W8A8"}, {"quantization": "ascend", "dtype": "bfloat16"}),
    "dynamic experts": (
        "EXPERTS",
        {"": "W8A8_DYNAMIC"},
        TWO_RANKS | {"enable_expert_parallel": True},
    ),
    "4-bit experts": ("EXPERTS", {"mlp": "W4A8_DYNAMIC", "": "W8A8_DYNAMIC"}, TWO_RANKS),
    "compressed-tensors": ("EXPERTS", "W8A8", {"dtype": "bfloat16"}),
    "compressed-tensors, static": ("DENSE", "W8A8, static", {}),
}
BASES = "unrotated", "rotated"
OTHER_HEADS = "eagle", "dspark", "p_eagle", "pard2", "mlp"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("quantized"), []
    sources = {it: make_tiny(root / it, **getattr(quantized, it)) for it in ("DENSE", "EXPERTS")}
    for number, (name, (shape, kinds, _)) in enumerate(CASES.items()):
        folder = root / str(number)  # ModelSlim refuses a path with a space.
        if isinstance(kinds, str):
            quantized.quantize(sources[shape], folder, kinds)
        else:
            jobs.append((sources[shape], folder, kinds, "shifted" in name))
    speaker = counting.sequential(root / "speaker", counting.with_synonyms(counting.speaker()))
    jobs += [(speaker, root / it, {"": "W8A8_DYNAMIC"}, False, it == "rotated") for it in BASES]
    quantized.modelslim(*jobs)
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_scheme_agrees_with_its_dequantized_weights_and_drafts_for_itself(name, checkpoints):
    model, floats = (
        str(checkpoints / str(list(CASES).index(name)) / it) for it in ("quantized", "floats")
    )
    arguments = CASES[name][2] | {
        "compilation_config": {"decode_cudagraph_capture_request_sizes": [3]}
    }
    with npu_engine(model, speculative_config=volley(model, 2), **arguments) as llm:
        results = generate(llm, PROMPTS, greedy(8, logprobs=5))
        assert acceptance(llm) > 0.8
    errors = oracle.score_errors(floats, results)
    # Every product's inputs are rounded to 8 bits, and more coarsely by a fixed scale.
    assert errors.quantile(0.95) < (0.1 if "static" in name else 0.03)


@pytest.mark.parametrize(
    "kind", ["eagle3", "dflash", *(pytest.param(it, marks=pytest.mark.long) for it in OTHER_HEADS)]
)
def test_a_head_is_accepted_as_often_on_a_rotated_checkpoint(kind, checkpoints, tmp_path):
    _, spec = counting.make(kind, tmp_path)
    spec |= {"num_speculative_tokens": 3}
    spec["speculator_options"] = {"adaptive": False, "copy_repeats": False}
    prompts, answers = (it[:6] for it in counting.prompts_and_answers())
    rates = []
    for basis in BASES:
        model = str(checkpoints / basis / "quantized")
        with npu_engine(model, speculative_config=spec, enforce_eager=True) as llm:
            assert tokens_of(generate(llm, prompts, greedy(12))) == [it[:12] for it in answers]
            rates.append(acceptance(llm))
    assert rates[0] > 0.7
    assert rates[1] == pytest.approx(rates[0], rel=0.05)


def test_the_doctor_tries_each_product_that_a_checkpoint_needs(checkpoints):
    from vllm_volley.cli import ascend_checks

    def products(name):
        target = str(checkpoints / str(list(CASES).index(name)) / "quantized")
        sizes = {"tensor_parallel_size": 1, "data_parallel_size": 1, "max_model_len": None}
        _, variants = ascend_checks.variants_of(
            Namespace(target=target, draft=None, engine_flags=[], **sizes)
        )
        found = [(it.check.__name__, dict(it.arguments)) for it in variants]
        return {
            (check, it["bits"], it.get("is_static"))
            for check, it in found
            if "bits" in it and (it["outputs"], it["inputs"]) in ((256, 128), (768, 128))
        }

    def check():
        assert products("static, by the flag") == {("quantized_linear", 8, True)}
        assert {("quantized_experts", 4, None), ("quantized_linear", 8, False)} <= products(
            "4-bit experts"
        )

    in_a_child(check)


def test_a_scheme_that_only_the_cpu_runs_is_refused(tmp_path):
    model = make_tiny(tmp_path)
    config = {"quant_method": "awq", "bits": 4, "group_size": 128}
    quantized.edit_config(model, quantization_config=config)
    with pytest.raises(ValueError, match=r"does not support AWQ.*one of: ModelSlim W8A8, "):
        EngineArgs(model, skip_tokenizer_init=True).create_engine_config()
