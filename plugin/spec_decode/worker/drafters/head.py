"""A draft head that one of vLLM's speculators runs: MTP, EAGLE, DFlash, DSpark and their kin."""

from collections.abc import Callable

from torch import Tensor

from ...values import DraftPlan, Drafts
from ..step import DraftContext
from .base import Drafter, Parts


class VllmHead(Drafter):
    def __init__(self, parts: Parts, propose: Callable[..., Tensor]) -> None:
        super().__init__(parts)
        self.propose = propose

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        return self.as_planned(self.propose(*context.vllm_arguments, plan.num_drafts), plan)
