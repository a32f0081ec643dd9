"""Any causal language model with the target's tokenizer: one pass for each draft."""

import copy
from collections.abc import Collection
from typing import Any

from .base import Format, Shapes


class LanguageModel(Format):
    name = "sequential"

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        return True

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        """Whatever transformers has in this model, if the checkpoint follows its names."""
        import torch
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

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
