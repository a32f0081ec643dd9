"""PARD (arXiv:2504.18583): a causal model trained to draft from mask tokens, all in one pass.

The newest token is followed by K - 1 masks, at consecutive positions under the usual causal mask.
"""

from typing import Any

from .language_model import LanguageModel


class Pard(LanguageModel):
    name = "PARD"
    parallel = True

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        if getattr(hf_config, "pard2", False) or getattr(hf_config, "spd_type", None) == "pard2":
            raise ValueError(
                "The drafter is a PARD-2 checkpoint, which takes the target's features. Volley "
                "does not support those: use a PARD checkpoint or a plain draft model."
            )
        self.mask_token_id = self._mask_token("pard_token", getattr(hf_config, "pard_token", None))

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        kind = getattr(hf_config, "spd_type", None)
        return kind in ("pard", "pard2") or getattr(hf_config, "pard_token", None) is not None
