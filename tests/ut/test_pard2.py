"""What a PARD-2 checkpoint must hold, and which targets it fits."""

from pathlib import Path

import pytest
import torch

from tests import heads
from vllm_volley.spec_decode.config import spec as draft_spec

CONFIG = heads.Pard2().config


def test_the_target_outputs_the_layers_that_it_needs_and_no_others(configure):
    spec = configure(drafter=CONFIG).speculative_config
    assert spec.uses_aux_hidden_states
    assert spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids == [0, 1]
    last_only = heads.Pard2(layers=[-1]).config
    assert not configure(drafter=last_only).speculative_config.uses_aux_hidden_states


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pard2_target_layers": None}, "has no pard2_target_layers"),
        ({"pard2_target_layers": [-1, -2, -8]}, "3 layers of 72"),
        ({"pard2_target_dim": 4096}, "takes 4096 features"),
    ],
)
def test_one_made_for_another_target_is_refused_unless_it_runs_without_features(
    changes, message, configure
):
    with pytest.raises(ValueError, match=f'{message}.*"target_features": false'):
        configure(drafter=CONFIG | changes)
    options = {"target_features": False}
    spec = configure(drafter=CONFIG | changes, speculator_options=options).speculative_config
    assert draft_spec.of(spec).needs.catches_up
    assert not spec.uses_aux_hidden_states


def test_a_missing_or_misshapen_projection_is_named(configure):
    spec = configure(drafter=CONFIG).speculative_config
    checkpoint, draft = draft_spec.of(spec).format, spec.draft_model_config
    with pytest.raises(ValueError, match=r"lacks warp_model\.bin"):
        checkpoint.projection(draft)
    torch.save({"target_proj.weight": torch.zeros(72, 216)}, Path(draft.model, "warp_model.bin"))
    with pytest.raises(ValueError, match=r"no target_proj\.bias of the shape \[72\]"):
        checkpoint.projection(draft)
