"""What every drafter is built from, and what it does."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.states import RequestState

from ...config.spec import DraftSpec
from ...traits import DeviceTraits
from ...values import DraftCost, DraftPlan, Drafts
from ..passes.model import DraftModel
from ..sampling import DraftSampler
from ..step import DraftContext


class Parts(NamedTuple):
    spec: DraftSpec
    traits: DeviceTraits
    config: VllmConfig
    device: torch.device
    # Every request's tokens, by request index.
    requests: RequestState
    # None where drafts are copied from text, or one of vLLM's speculators runs the model.
    model: DraftModel | None = None
    sampler: DraftSampler | None = None


class Drafter:
    def __init__(self, parts: Parts) -> None:
        self.needs, self.options, self.traits = parts.spec.needs, parts.spec.options, parts.traits
        self.requests, self.ceiling = parts.requests, parts.config.num_speculative_tokens

    def add_request(self, req_index: int) -> None:
        """A new or resumed request has been given this index."""

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        """Takes in this step's tokens, and drafts. The plan may ask for no drafts."""
        raise NotImplementedError

    def profile(self, context: DraftContext, plan: DraftPlan) -> None:
        """Takes the memory of a step, so that vLLM can size the KV cache, which is not made yet."""
        self.draft(context, plan)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        """Chooses the shapes to capture. It is called once the KV cache exists."""

    def capture(self) -> None:
        """Captures those shapes."""

    def as_planned(self, tokens: Tensor, plan: DraftPlan) -> Drafts:
        """The result of drafting the plan's K for every request."""
        k = plan.num_drafts
        num_made = self.ceiling if k and self.needs.always_drafts_all else k
        cost = DraftCost(self.needs.num_passes(num_made), len(tokens) * num_made)
        return Drafts(tokens[:, :k], plan.lengths, cost)
