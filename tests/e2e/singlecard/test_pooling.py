"""Embeddings and reranking, against transformers."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.e2e import unchanged
from tests.e2e.engines import cpu_only, engine, tiny_prompts
from tests.models import TINY, add_tokenizer, make_tiny

pytestmark = [cpu_only, pytest.mark.usefixtures("_no_gradients")]
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Rivers flow to the sea.", "Hi", "The committee met on Tuesday, and again on Friday. " * 5]
WHOLE = {"max_num_batched_tokens": 256}


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def embeddings(llm, prompts):
    return torch.tensor([it.outputs.embedding for it in llm.embed(prompts, use_tqdm=False)])


def test_minilm_embeds_as_in_transformers_and_the_same_in_any_batch():
    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    for name in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        hf_hub_download(MINILM, name)
    states = [model(**tokenizer(it, return_tensors="pt"))[0].mean(1) for it in TEXTS]
    with engine(MINILM, **WHOLE) as llm:
        together = embeddings(llm, TEXTS)
        assert together.equal(torch.cat([embeddings(llm, it) for it in TEXTS]))
    torch.testing.assert_close(together, F.normalize(torch.cat(states)), atol=1e-5, rtol=0)


def test_a_cross_encoder_ranks_as_in_transformers():
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    tokenizer, query = AutoTokenizer.from_pretrained(RERANKER), "Where do rivers go?"
    expected = [float(model(**tokenizer(query, it, return_tensors="pt")).logits) for it in TEXTS]
    with engine(RERANKER, **WHOLE) as llm:
        scores = [it.outputs.score for it in llm.score(query, TEXTS, use_tqdm=False)]
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_decoder_embeds_a_prompt_that_is_chunked_or_cached(family, tmp_path):
    model, texts = make_tiny(tmp_path, family), tiny_prompts([3, 130])
    states = [AutoModel.from_pretrained(model)(torch.tensor([it]))[0][:, -1] for it in texts]
    with engine(add_tokenizer(model), runner="pooling") as llm:
        first, again = (embeddings(llm, unchanged.as_prompts(texts)) for _ in range(2))
    assert first.equal(again)
    torch.testing.assert_close(first, F.normalize(torch.cat(states)), atol=1e-5, rtol=0)


def test_a_decoder_scores_a_text(tmp_path):
    config = AutoConfig.for_model("qwen3", **TINY, num_labels=1)
    (model := AutoModelForSequenceClassification.from_config(config)).save_pretrained(tmp_path)
    texts = tiny_prompts([3, 70])
    with engine(add_tokenizer(str(tmp_path))) as llm:
        scores = [it.outputs.probs[0] for it in llm.classify(unchanged.as_prompts(texts))]
    expected = [float(model(torch.tensor([it])).logits.sigmoid()) for it in texts]
    assert scores == pytest.approx(expected, abs=1e-4)
