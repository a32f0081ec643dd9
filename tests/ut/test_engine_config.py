"""What the user's arguments become, and which are refused, before any engine starts."""

import itertools

import pytest
from vllm import EngineArgs

from tests.models import TINY_VOCAB, make_tiny
from vllm_volley.spec_decode import config as spec_config


@pytest.fixture
def configure(tmp_path):
    folders = (tmp_path / str(index) for index in itertools.count())

    def configure(engine=(), drafter=None, **spec):
        if drafter is not None:
            spec = {"method": "volley", "model": make_tiny(next(folders), **drafter)} | spec
        arguments = {
            "skip_tokenizer_init": True,
            "speculative_config": spec or None,
            **dict(engine),
        }
        return EngineArgs(make_tiny(next(folders)), **arguments).create_engine_config()

    return configure


def test_a_drafter_needs_no_other_setting(configure):
    spec = configure(drafter={}).speculative_config
    assert spec.num_speculative_tokens == 5
    assert spec.max_num_new_slots_for_drafting == 1
    assert spec_config.Options.parse(spec.speculator_options) == ("exact", False, "int8")


def test_the_scheduler_leaves_room_for_a_parallel_drafters_masks(configure):
    spec = configure(drafter={"pard_token": 0}, num_speculative_tokens=7).speculative_config
    assert spec.max_num_new_slots_for_drafting == 7


def test_another_platform_gets_only_what_the_host_can_do(monkeypatch):
    monkeypatch.setattr(spec_config, "current_platform", object())
    assert spec_config.Options.parse(None) == ("rejection", False, "original")
    with pytest.raises(ValueError, match="cannot be 'int8' on this backend"):
        spec_config.Options.parse({"draft_weights": "int8"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "volley", "num_speculative_tokens": 3}, 'Add "model"'),
        ({"drafter": {"pard_token": TINY_VOCAB}}, "pard_token is 40.*0 to 39"),
        ({"drafter": {"pard_token": -1}}, "pard_token is -1"),
        ({"drafter": {"pard_token": "3"}}, "pard_token is '3'"),
        ({"drafter": {"spd_type": "pard"}}, "pard_token is None"),
        ({"drafter": {"pard_token": 3, "pard2": True}}, "PARD-2"),
        ({"drafter": {}, "speculator_options": {"draft_weight": 1}}, "mean 'draft_weights'"),
        ({"drafter": {}, "speculator_options": {"draft_weights": "int4"}}, '"int8", "original"'),
        ({"drafter": {}, "draft_sample_method": "probabilistic"}, "draft_sample_method. Remove"),
        ({"drafter": {}, "rejection_sample_method": "block"}, "rejection_sample_method='block'"),
        ({"method": "ngram", "num_speculative_tokens": 3}, "method 'ngram'. Use"),
        ({"engine": {"block_size": 8}}, "--block-size to a multiple of 16"),
        ({"engine": {"tensor_parallel_size": 2}}, "more than one worker"),
        ({"engine": {"enable_lora": True}}, "LoRA"),
        ({"engine": {"quantization": "fp8"}}, "fp8.*unquantized"),
        ({"engine": {"enable_prompt_embeds": True}}, "--enable-prompt-embeds"),
    ],
)
def test_what_cannot_run_is_refused_with_the_fix(arguments, message, configure):
    with pytest.raises(ValueError, match=message):
        configure(**arguments)
