"""Models that see, against transformers."""

import base64
import io

import openai
import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests import families, pictures, wrapped_heads
from tests.e2e import scripted, unchanged
from tests.e2e.engines import counter, cpu_only, defaults, details, engine, greedy
from tests.e2e.server import server
from tests.e2e.trained_heads import plain
from tests.models import make_tiny

pytestmark = cpu_only
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(
    ("family", "kind"),
    [("Qwen3-VL", "eagle-3"), ("Qwen3-VL", "text"), ("Gemma 3", "text"), ("Mistral 3", "text")],
)
def test_a_family_sees_as_in_transformers_beside_a_drafter(family, kind, tmp_path, monkeypatch):
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    model, placeholder = pictures.make(tmp_path / "target", family)
    folder, prompts = tmp_path / "drafter", pictures.prompts(placeholder)
    drafter = make_tiny(folder) if kind == "text" else wrapped_heads.Eagle3().save(folder)
    with engine(model, speculative_config=defaults(drafter)) as llm:
        llm.collective_rpc("preempt_now_and_then", args=(17,))
        first, other, again = (llm.generate(prompts[it], greedy(1))[0] for it in (0, 1, 0))
        assert first.prompt_token_ids == other.prompt_token_ids
        assert other.num_cached_tokens == 0 < again.num_cached_tokens
        results = unchanged.check(llm, prompts)
    assert pictures.score_errors(model, prompts, results).max() < 0.001


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.5 with experts"])
def test_a_hybrids_own_head_gets_the_pictures_embeddings(family, tmp_path):
    model, placeholder = pictures.make(tmp_path, family)
    prompts, params = pictures.prompts(placeholder), greedy(16, logprobs=5)
    spec = defaults(families.add_mtp(model), 2) | {"speculator_options": {"adaptive": False}}
    with engine(model, speculative_config=spec) as llm:
        llm.collective_rpc("count_embeddings_for_the_head")
        results = llm.generate(prompts, params)
        assert llm.collective_rpc("counted_embeddings")[0] >= 4
        assert counter(llm, "spec_decode_num_verified_tokens")
        assert details(results) == details(llm.generate(prompts, plain(params)))
    assert pictures.score_errors(model, prompts, results).max() < 0.001


def test_smolvlm_agrees_with_transformers_on_a_picture():
    AutoModelForImageTextToText.from_pretrained(SMOLVLM)
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    prompts = [{"prompt": text, "multi_modal_data": {"image": [pictures.picture(0)]}}]
    one_tile = {"do_image_splitting": False}
    with engine(SMOLVLM, mm_processor_kwargs=one_tile) as llm:
        results = llm.generate(prompts, greedy(6, logprobs=5))
    assert pictures.score_errors(SMOLVLM, prompts, results, **one_tile).max() < 0.005


def test_a_damaged_picture_fails_its_own_request(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model, placeholder = pictures.make(tmp_path, "Mistral 3")
    pictures.picture(0).save(whole := io.BytesIO(), "PNG")
    flags = f"--chat-template={{{{ '{placeholder}' }}}}", "--kv-cache-memory-bytes=16M"
    flags += "--chat-template-content-format=string", "--quantization=int8_per_channel_weight_only"
    with server(model, {"method": "volley"}, *flags) as url:
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions

        def ask(data):
            address = {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}
            message = {"role": "user", "content": [{"type": "image_url", "image_url": address}]}
            return chat.create(model=model, messages=[message], max_tokens=4).usage

        for data in (whole.getvalue()[:200], b"not a picture", b""):
            with pytest.raises(openai.APIStatusError) as error:
                ask(data)
            assert error.value.status_code // 100 == 4
        assert ask(whole.getvalue()).completion_tokens == 4
