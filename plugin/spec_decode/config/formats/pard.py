"""PARD (arXiv:2504.18583): a causal model trained to draft from mask tokens, all in one pass.

The newest token is followed by K - 1 masks, at consecutive positions under the usual causal mask.
"""

from typing import Any

from .. import kinds
from .base import head_kind
from .language_model import LanguageModel


class Pard(LanguageModel):
    name = "PARD"
    kind, hybrid_kind = kinds.PARALLEL, kinds.PARALLEL_HYBRID

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        self.mask_token_id = self._mask_token("pard_token", getattr(hf_config, "pard_token", None))

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        has_mask = getattr(hf_config, "pard_token", None) is not None
        is_pard = has_mask or getattr(hf_config, "spd_type", None) == "pard"
        return is_pard and not head_kind(hf_config)
