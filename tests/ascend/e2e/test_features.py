"""Adapters, pictures, embeddings, stages and the connector on Ascend.

Their references are those that the CPU backend's tests agree with to a thousandth.
"""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel

from tests import adapters, pictures
from tests.ascend.e2e.conftest import SIMULATED_NPU
from tests.ascend.e2e.cpu_peer import NEAR_TIE
from tests.ascend.e2e.test_engines import npu_engine
from tests.e2e import oracle, unchanged
from tests.e2e.engines import acceptance, generate, greedy, tiny_prompts, volley
from tests.e2e.singlecard.test_connector import cached, through
from tests.models import TINY, add_tokenizer, make_tiny

pytestmark = pytest.mark.timeout(300)
SCORED, TEXTS = greedy(6, logprobs=2), tiny_prompts([3, 17, 131])
FEW_GRAPHS = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [4]}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("target"), "qwen3")


def test_adapters_share_a_batch_in_graphs(target, tmp_path):
    made = [adapters.make(target, tmp_path, it, size=0.03) for it in (1, 2)]
    requests, references = zip(made[0], (None, target), made[1], strict=True)
    settings = {"enable_lora": True, "max_loras": 2, "speculative_config": volley(None, 2)}
    with npu_engine(target, **settings, **FEW_GRAPHS) as llm:
        results = llm.generate(unchanged.as_prompts(TEXTS), SCORED, lora_request=list(requests))
        results += generate(llm, TEXTS[:1], SCORED)
        if SIMULATED_NPU:
            ((captured, planned),) = llm.collective_rpc("graphs_captured_and_planned")
            assert captured == planned
    for result, reference in zip(results, (*references, target), strict=True):
        assert oracle.score_errors(reference, [result]).max() < NEAR_TIE
    assert oracle.score_errors(target, results[:1]).max() > 3 * NEAR_TIE


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(it, marks=() if it in ("Qwen3-VL", "Gemma 3") else pytest.mark.long)
        for it in pictures.SIGHTED
    ],
)
def test_a_family_sees(family, tmp_path):
    model, placeholder = pictures.make(tmp_path, family)
    prompts, is_coarse = pictures.prompts(placeholder), family.startswith(("Gemma", "Qwen3.5"))
    settings = {"dtype": "bfloat16" if is_coarse else "float16", "skip_tokenizer_init": False}
    with npu_engine(model, speculative_config=volley(None, 2), **settings, **FEW_GRAPHS) as llm:
        results = llm.generate(prompts, SCORED)
    assert pictures.score_errors(model, prompts, results).max() < NEAR_TIE * (8 if is_coarse else 1)


def test_an_encoder_embeds(tmp_path):
    sizes = TINY | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).eval()
    model.requires_grad_(False).save_pretrained(tmp_path)
    settings = {"skip_tokenizer_init": False, "max_num_batched_tokens": 256}
    with npu_engine(add_tokenizer(str(tmp_path)), **settings) as llm:
        found = torch.tensor(
            [it.outputs.embedding for it in llm.embed(unchanged.as_prompts(TEXTS))]
        )
    expected = F.normalize(torch.cat([model(torch.tensor([it]))[0][:, 0] for it in TEXTS]))
    torch.testing.assert_close(found, expected, atol=0.003, rtol=0)


def test_two_stages_draft_and_load_their_blocks_from_a_folder(target, tmp_path):
    settings = {"speculative_config": volley(target, 2), "pipeline_parallel_size": 2}
    settings |= through(tmp_path, "kv_both") | FEW_GRAPHS | {"enable_prefix_caching": False}
    with npu_engine(target, **settings) as llm:
        first, again = (generate(llm, TEXTS, SCORED) for _ in range(2))
        assert acceptance(llm) > 0.8
    assert (cached(first), cached(again)) == ([0, 0, 0], [0, 0, 128])
    assert oracle.score_errors(target, first + again).max() < NEAR_TIE
