"""Any causal language model: one pass for each draft."""

import copy
from collections.abc import Collection
from typing import Any

from ....families import RECURRENT, as_text_only
from .. import kinds
from .base import EAGLE_WEIGHTS, Format, Shapes, head_kind

# How transformers names a model that generates text.
GENERATES_TEXT = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class LanguageModel(Format):
    name = "sequential"
    # The second is for a model with recurrent layers.
    kind, hybrid_kind = kinds.SEQUENTIAL, kinds.HYBRID

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        if hf_config is not None and hf_config.get_text_config().model_type in RECURRENT:
            self.kind = self.hybrid_kind

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

        return not head_kind(hf_config) and any(
            name.endswith(GENERATES_TEXT) or name in _TEXT_GENERATION_MODELS
            for name in hf_config.architectures or ()
        )

    def fit_to(self, spec: Any, options: Any) -> None:
        """LongRoPE has short and long frequencies, and vLLM picks one set by a model's length.

        It would give the drafter its short length by default, though the target has the long set.
        """
        draft, text = spec.draft_model_config, self.config.get_text_config()
        if draft.is_multimodal_model:
            draft.multimodal_config.language_model_only = True
            draft.skip_tokenizer_init = True  # It would look for the tokens that mark images.
            as_text_only(draft)
        rope_type = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
        if rope_type == "longrope" and spec.max_model_len is None:
            target_length = spec.target_model_config.max_model_len
            draft.max_model_len = min(target_length, text.max_position_embeddings)

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        """Whatever transformers has in this model, if the checkpoint follows its names."""
        import torch
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        if EAGLE_WEIGHTS & set(found):  # Its config is a one-layer Llama's.
            raise ValueError(
                "The drafter is a draft head for EAGLE (it has fc.weight), but its config says it "
                'is a language model. Set "method" to "eagle", and add "speculator_options": {}.'
            )
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return {}
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config))
        prefix = f"{model.base_model_prefix}."
        strip = "" if any(name.startswith(prefix) for name in found) else prefix
        known = {name.removeprefix(strip) for name in model.state_dict()}
        if any(name.endswith(".weight") and name not in known for name in found):
            return {}
        # Tied weights are listed once, under the embedding's name.
        tied = set(getattr(model, "all_tied_weights_keys", ()))
        return {
            name.removeprefix(strip): tuple(weight.shape)
            for name, weight in model.named_parameters()
            if name not in tied
        }
