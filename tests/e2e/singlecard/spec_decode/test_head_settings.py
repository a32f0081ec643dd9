"""Draft heads as their authors save them: each tensor and setting is used, or refused."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests import heads, wrapped_heads
from tests.e2e import oracle
from tests.e2e.drafting import Drafter, K, watch, wrong_drafts
from tests.e2e.engines import greedy, tiny_engine, tiny_prompts, volley
from tests.e2e.test_doctor import failures, make
from tests.quantized import edit_config
from vllm_volley.spec_decode.config import head_settings


def with_a_bias(folder, monkeypatch):
    head = wrapped_heads.Eagle()
    head.fc.bias = nn.Parameter(torch.randn(wrapped_heads.WIDTH))
    return head, head.save(folder)


def with_layers_counted_from_0(folder, monkeypatch):
    monkeypatch.setattr(wrapped_heads, "TAPS", [1, 3, 4])
    head = wrapped_heads.Eagle3()
    own = {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]}
    changes = {
        "architectures": ["LlamaForCausalLMEagle3"],
        **dict.fromkeys(own),
        "eagle_config": own,
    }
    edit_config(path := head.save(folder), **changes)
    return head, path


def dflash(folder, kind="dflash", **settings):
    path = wrapped_heads.DFlash(1 + K).save(folder, kind)
    config = json.loads(Path(path, "config.json").read_text())
    edit_config(path, dflash_config=config.get("dflash_config", {}) | settings)
    return path


def drafts_of(target, path):
    with tiny_engine(target, speculative_config=volley(path, K, draft_weights="original")) as llm:
        return [watch(llm, [prompt], greedy(10))[1] for prompt in tiny_prompts([5, 20])]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)


@pytest.mark.parametrize("make_head", [with_a_bias, with_layers_counted_from_0])
def test_drafts_equal_those_of_the_head_as_it_was_trained(make_head, deep, tmp_path, monkeypatch):
    head, path = make_head(tmp_path, monkeypatch)
    reference = Drafter(path, partial(wrapped_heads.drafts, head, oracle.load(deep)), K)
    assert not any(wrong_drafts(reference, steps) for steps in drafts_of(deep, path))


def test_causal_head_means_what_causal_does(deep, tmp_path):
    keys = "causal_head", "causal", "use_aux_hidden_state"
    theirs, vllms, neither = (drafts_of(deep, dflash(tmp_path / it, **{it: True})) for it in keys)
    assert theirs == vllms != neither


def test_specforges_dspark_drafts_as_the_same_head_in_vllms_spelling_does(deep, tmp_path):
    ours, theirs = dflash(tmp_path / "ours", "dspark"), dflash(tmp_path / "theirs", "dspark")
    config = json.loads((file := Path(theirs, "config.json")).read_text())
    own = {key: config.pop(key) for key in ("markov_rank", "mask_token_id", "target_layer_ids")}
    own |= {"projector_type": "dspark", "markov_head_type": "vanilla", "attention_mode": "gqa"}
    file.write_text(
        json.dumps(config | {"architectures": ["DSparkDraftModel"], "dflash_config": own})
    )
    assert drafts_of(deep, theirs) == drafts_of(deep, ours)


@pytest.mark.parametrize(
    ("key", "value"),
    [("projector_type", "domino"), ("markov_head_type", "rnn"), ("shift_label", True)],
)
def test_a_kind_of_head_that_nothing_computes_is_refused_by_its_key(key, value, deep, tmp_path):
    assert f"has {key}: {value!r}" in failures(deep, dflash(tmp_path, **{key: value}))[0]


def test_a_setting_that_nothing_reads_is_named(deep, tmp_path):
    with mock.patch.object(head_settings, "logger") as logger:
        assert not failures(deep, dflash(tmp_path, new_gate="tanh"))
    assert logger.warning.call_args.args[1] == "new_gate"


def test_specforges_p_eagle_runs_once_it_is_given_the_mask_token_that_it_lacks(deep, tmp_path):
    weights = heads.PEagle(num_layers=2).state_dict()
    config = heads.layer_config("llama", 2) | {"architectures": ["PEagleDraftModel"]}
    path = heads.save(
        tmp_path, config | {"draft_vocab_size": len(weights["lm_head.weight"])}, weights
    )
    assert "mask_token_id is None" in failures(deep, path)[0]
    edit_config(path, mask_token_id=heads.MASK, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    assert drafts_of(deep, path)
