"""PARD (arXiv:2504.18583): a causal model trained to draft from mask tokens, all in one pass.

The newest token is followed by K - 1 masks, at consecutive positions under the usual causal mask.
"""

from typing import Any

from .base import Drafter


class Pard(Drafter):
    name = "PARD"

    def __init__(self, mask_token_id: int) -> None:
        self.mask_token_id = mask_token_id

    @classmethod
    def recognise(cls, hf_config: Any) -> "Pard | None":
        token, kind = getattr(hf_config, "pard_token", None), getattr(hf_config, "spd_type", None)
        if getattr(hf_config, "pard2", False) or kind == "pard2":
            raise ValueError(
                "The drafter is a PARD-2 checkpoint, which takes the target's features. Volley "
                "does not support those: use a PARD checkpoint or a plain draft model."
            )
        if token is None and kind != "pard":
            return None
        vocab_size = hf_config.get_text_config().vocab_size
        if type(token) is not int or not 0 <= token < vocab_size:
            raise ValueError(
                f"The PARD drafter's pard_token is {token!r}, which is not a token id from 0 to "
                f"{vocab_size - 1}. Set it in config.json to the mask token used in training."
            )
        return cls(token)

    def drafts_per_pass(self, num_drafts: int) -> int:
        return num_drafts
