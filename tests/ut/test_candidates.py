"""What `"model": "auto"` chooses, and what the doctor offers."""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoConfig
from vllm.config import ModelConfig

from tests import wrapped_heads
from tests.e2e import oracle
from tests.models import GLM, SMOLLM, add_tokenizer, inspect_models_in_this_process, make_tiny
from vllm_volley.cli import fit
from vllm_volley.spec_decode import traits
from vllm_volley.spec_decode.config import candidates
from vllm_volley.spec_decode.config import spec as draft_spec

QWEN = "Qwen/Qwen3-0.6B"
# Layers, hidden size and intermediate size.
SHAPES = {"8B": (36, 4096, 12288), "3B": (36, 2048, 11008), "0.4B": (32, 960, 2560)}


def save_config(folder, model_type, size):
    keys = "num_hidden_layers", "hidden_size", "intermediate_size"
    config = AutoConfig.for_model(model_type, **dict(zip(keys, SHAPES[size], strict=True)))
    config.architectures = [f"{type(config).__name__.removesuffix('Config')}ForCausalLM"]
    config.save_pretrained(folder)
    inspect_models_in_this_process()
    return str(folder)


@pytest.fixture
def target(tmp_path):
    def target(name, model_type, size, **settings):
        folder = save_config(tmp_path / name, model_type, size)
        return ModelConfig(folder, skip_tokenizer_init=True, **settings)

    return target


@pytest.fixture
def hub(monkeypatch):
    """The files that can be downloaded, by repository and name."""
    files = {}
    for name in "get_hf_file_to_dict", "get_hf_file_bytes":
        monkeypatch.setattr(candidates, name, lambda file, model: files.get((model, file)))
    return files


@pytest.mark.parametrize(
    ("name", "model_type", "size", "first"),
    [
        ("Qwen3-8B", "qwen3", "8B", "RedHatAI/Qwen3-8B-speculator.eagle3"),
        ("qwen3-8b-FP8", "qwen3", "8B", "RedHatAI/Qwen3-8B-speculator.eagle3"),
        (
            "models--Qwen--Qwen3-8B/snapshots/0a",
            "qwen3",
            "8B",
            "RedHatAI/Qwen3-8B-speculator.eagle3",
        ),
        ("Qwen3-8B-Base", "qwen3", "8B", "amd/PARD-Qwen3-0.6B"),
        ("our-fine-tune", "qwen2", "8B", "Qwen/Qwen2.5-0.5B-Instruct"),
        ("other", "llama", "8B", QWEN),
        ("SmolLM3-3B", "llama", "3B", SMOLLM),
        ("Llama-3.2-3B-Instruct", "llama", "3B", SMOLLM),
        ("Qwen3-0.4B", "qwen3", "0.4B", "ngram"),
    ],
)
def test_the_best_drafter_that_is_small_enough_comes_first(name, model_type, size, first, target):
    found = [it.model for it in candidates.of(target(name, model_type, size))]
    assert (found[0], found[-1], len(found)) == (first, "ngram", len(set(found)))


def test_an_accelerator_prefers_a_parallel_head(target, monkeypatch):
    monkeypatch.setattr(traits, "of_platform", traits.DeviceTraits)
    first, *_ = candidates.of(target("Qwen3-8B", "qwen3", "8B"))
    assert first.model == "z-lab/Qwen3-8B-DFlash-b16"
    assert first.what == "a DFlash drafter listed at https://github.com/z-lab/dflash"


def test_what_cannot_be_downloaded_is_passed_over_and_the_licence_is_named(target, hub):
    model = target("other", "llama", "8B")
    assert candidates.choose(model) == "ngram"
    hub[SMOLLM, "config.json"] = {"model_type": "llama"}
    for card, licence in (None, "states none"), (b"---\nlicense: mit\n---\n", "licence: mit."):
        hub[SMOLLM, "README.md"] = card
        with mock.patch.object(candidates.logger, "info") as log:
            assert candidates.choose(model) == SMOLLM
        passed, chosen = (it.args[0] % it.args[1:] for it in log.call_args_list)
        assert f"{QWEN}, since it cannot be downloaded" in passed
        assert SMOLLM in chosen
        assert licence in chosen


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_trust_in_the_targets_code_never_runs_a_drafters(file, target, hub):
    hub[QWEN, "config.json"] = {"model_type": "qwen3"}
    hub[QWEN, file] = {"auto_map": {}}
    assert candidates.choose(target("other", "llama", "8B")) == QWEN
    assert candidates.choose(target("other", "llama", "8B", trust_remote_code=True)) == "ngram"


def test_auto_configures_the_engine_with_its_choice(configure, tmp_path, hub, monkeypatch):
    def chosen(**engine):
        config = configure(engine, method="volley", model="auto")
        return draft_spec.of(config.speculative_config).name

    assert chosen() == "n-gram"
    with_head = make_tiny(tmp_path / "glm", **GLM)
    wrapped_heads.Mtp(oracle.load(with_head)).add_to(with_head, oracle.load(with_head))
    assert chosen(model=with_head) == "MTP"
    drafter = make_tiny(tmp_path / "drafter")
    monkeypatch.setattr(candidates, "GENERAL", [(drafter, 0)])
    hub[drafter, "config.json"] = {"model_type": "llama"}
    assert chosen() == "sequential"


def test_the_doctor_gives_each_candidates_command_and_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "get_hf_file_to_dict", None)
    folder = add_tokenizer(Path(save_config(tmp_path / "my model", "llama", "8B")))
    sizes = dict.fromkeys(fit.SIZES, 1) | {"max_model_len": None}
    args = Namespace(target=str(folder), draft=None, engine_flags=["--dtype", "bfloat16"], **sizes)
    offered = [it.detail for it in fit.check(args) if it.name == "candidate"]
    commands = [shlex.split(it[it.index("vllm serve") :]) for it in offered]
    assert [json.loads(it[-1])["model"] for it in commands] == [QWEN, SMOLLM, "ngram"]
    assert commands[0][2:-1] == [str(folder), "--dtype", "bfloat16", "--speculative-config"]
