"""LoRA, against transformers on the model that peft merges each adapter into."""

import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.lora.request import LoRARequest

from tests import adapters, families, quantized
from tests.e2e import drafting, oracle, scripted, unchanged
from tests.e2e.engines import cpu_only, defaults, engine, greedy, tiny_engine, tiny_prompts, volley
from tests.e2e.server import server
from tests.models import SMOLLM, add_tokenizer, fetch, make_tiny
from tests.serving import fetch as read

pytestmark = cpu_only
PROMPTS = unchanged.as_prompts(tiny_prompts([40, 17, 70, 33, 20, 2]))
LORA = {"enable_lora": True, "max_loras": 2, **unchanged.TIGHT}
ALL_LAYERS = [f"{it}_proj" for it in ("q", "k", "v", "o", "gate", "up", "down")]


def check_three_adapters(model, floats, folder, spec, tolerance=0.001, layers="all-linear", **more):
    """They take turns in two slots, beside requests that have none."""
    made = [adapters.make(floats, folder, it, rank=2 * it, layers=layers) for it in (1, 2, 3)]
    requests, references = zip(*made, (None, floats), *made[:2], strict=True)
    with tiny_engine(model, speculative_config=spec, **LORA, **more) as llm:
        results = unchanged.check(llm, PROMPTS, list(requests))
    for result, reference in zip(results, references, strict=True):
        assert oracle.score_errors(reference, [result]).max() < tolerance
    assert oracle.score_errors(floats, results[:1]).max() > 10 * tolerance


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return add_tokenizer(make_tiny(tmp_path_factory.mktemp("target")))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            it, marks=() if it in ("sequential", "p-eagle", "dflash") else pytest.mark.long
        )
        for it in drafting.EVERY_KIND
        if it != "mtp"  # Its test target has experts.
    ],
)
def test_adapters_share_a_batch_beside_a_drafter(kind, target, tmp_path, monkeypatch):
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    spec = defaults(drafting.EVERY_KIND[kind](tmp_path / "drafter", target).path)
    layers = [*ALL_LAYERS, "embed_tokens", "lm_head"]
    check_three_adapters(
        target, target, tmp_path, spec, layers=layers, enable_lora_embedding_modules=True
    )


def test_adapters_run_on_quantized_weights_that_are_split_over_ranks(tmp_path):
    model, floats = quantized.make(tmp_path, "W8A16")
    check_three_adapters(model, floats, tmp_path, volley(floats), tensor_parallel_size=2)


def test_adapters_run_on_a_hybrid(tmp_path):
    _, model, _ = families.make(tmp_path, "Qwen3.5")
    request, merged = adapters.make(model, tmp_path, 1)
    with tiny_engine(model, enable_lora=True, speculative_config=volley(model)) as llm:
        results = llm.generate(PROMPTS, greedy(12, logprobs=5), lora_request=request)
    assert oracle.score_errors(merged, results).max() < 0.001


def test_a_mixture_of_experts_takes_adapters_on_attention_with_the_flag_that_it_names(tmp_path):
    family, config = families.DECODERS["Qwen3 with experts"]
    model = make_tiny(tmp_path / "model", family, **config)
    with pytest.raises(ValueError, match="add --lora-target-modules qkv_proj o_proj"):
        EngineArgs(model, enable_lora=True, skip_tokenizer_init=True).create_engine_config()
    request, merged = adapters.make(model, tmp_path, 1, layers=ALL_LAYERS[:4])
    with tiny_engine(model, enable_lora=True, lora_target_modules=["qkv_proj", "o_proj"]) as llm:
        results = llm.generate(PROMPTS, greedy(6, logprobs=5), lora_request=request)
    assert oracle.score_errors(merged, results).max() < 0.001


def test_a_peft_adapter_on_real_weights_agrees_with_transformers(tmp_path):
    request, merged = adapters.make(fetch(SMOLLM), tmp_path, 1, size=0.01, rank=16)
    with engine(SMOLLM, enable_lora=True) as llm:
        results = llm.generate("The river rose", greedy(8, logprobs=5), lora_request=request)
    assert oracle.score_errors(merged, results).max() < 0.002
    assert oracle.score_errors(SMOLLM, results).max() > 0.1


def changed(change):
    def damage(folder):
        tensors = load_file(file := Path(folder, "adapter_model.safetensors"))
        save_file(change(tensors, min(tensors)), file)

    return damage


def cut_short(name):
    return lambda folder: Path(folder, name).write_bytes(Path(folder, name).read_bytes()[:-9])


DAMAGES = {
    "deserializing": cut_short("adapter_model.safetensors"),
    "line": cut_short("adapter_config.json"),
    "have the shapes": changed(lambda all, one: all | {one: all[one][:, :-1].contiguous()}),
    "NaN": changed(lambda all, one: all | {one: all[one] * torch.nan}),
    "only one of": changed(lambda all, one: {it: all[it] for it in all if it != one}),
    "None of its": changed(
        lambda all, _: {it.replace("layers.", "layers.9"): all[it] for it in all}
    ),
    "No adapter found": shutil.rmtree,
}


def test_a_damaged_adapter_fails_its_own_request_and_others_share_no_blocks(target, tmp_path):
    (first, _), (second, merged) = (adapters.make(target, tmp_path, it) for it in (1, 2))
    with tiny_engine(target, enable_lora=True) as llm:

        def run(request):
            return llm.generate(PROMPTS[0], greedy(4, logprobs=5), lora_request=request)[0]

        for number, (cause, damage) in enumerate(DAMAGES.items(), 10):
            damage(path := str(shutil.copytree(first.path, tmp_path / str(number))))
            with pytest.raises(ValueError, match=f"cannot be served.*{cause}"):
                run(LoRARequest(str(number), number, path))
        cached = [run(it).num_cached_tokens for it in (first, second, None, first)]
        assert cached == [0, 0, 0, 32]
        # New weights under the old name and path.
        shutil.copytree(second.path, first.path, dirs_exist_ok=True)
        result = run(LoRARequest(first.name, 3, first.path))
        assert oracle.score_errors(merged, [result]).max() < 0.001
        shutil.rmtree(first.path)  # It is in memory.
        assert run(LoRARequest(first.name, 3, first.path)).num_cached_tokens == 32


def test_a_server_loads_replaces_and_unloads_adapters(target, tmp_path):
    (first, one), (second, other) = (adapters.make(target, tmp_path, it, 0.2) for it in (1, 2))
    cut_short("adapter_model.safetensors")(damaged := shutil.copytree(first.path, tmp_path / "bad"))
    flags = "--enable-lora", "--dtype=float32", "--kv-cache-memory-bytes=16M"
    with server(target, defaults(target), *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as url:

        def post(route, **body):
            headers = {"Content-Type": "application/json"}
            try:
                request = urllib.request.Request(
                    f"{url}/v1/{route}", json.dumps(body).encode(), headers
                )
                return read(request)
            except urllib.error.HTTPError as error:
                return error.code

        def load(path, **more):
            return post("load_lora_adapter", lora_name="mine", lora_path=str(path), **more)

        def answer():
            settings = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
            reply = post("completions", model="mine", prompt=prompt, **settings)
            return reply if reply == 404 else json.loads(reply)["choices"][0]["token_ids"]

        prompt = PROMPTS[0]["prompt_token_ids"]
        assert (load(damaged), load(tmp_path / "absent"), answer()) == (400, 404, 404)
        assert b"Success" in load(first.path)
        assert load(damaged, load_inplace=True) == 400
        assert answer() == oracle.greedy_tokens(one, prompt, 8)
        assert b"Success" in post("unload_lora_adapter", lora_name="mine")
        assert answer() == 404
        shutil.copytree(second.path, first.path, dirs_exist_ok=True)
        assert b"Success" in load(first.path)
        assert answer() == oracle.greedy_tokens(other, prompt, 8)
