"""Any causal language model with the target's tokenizer: one pass for each draft."""

from typing import Any

from .base import Drafter


class Sequential(Drafter):
    name = "sequential"

    @classmethod
    def recognise(cls, hf_config: Any) -> "Sequential":
        return cls()

    def drafts_per_pass(self, num_drafts: int) -> int:
        return 1
