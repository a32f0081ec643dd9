"""What every drafter declares and does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import CUDAGraphMode

    from ..planning.values import DraftingDone, DraftPlan
    from ..sampling import DraftSampler
    from ..spec import DraftSpec
    from ..step import DraftContext
    from ..traits import DeviceTraits


class Needs(NamedTuple):
    """All that the config, the scheduler and the planner know about a drafter."""

    kv_cache: bool = True
    # Whether it takes the target's hidden states.
    target_features: bool = False
    # Whether one pass gives all of a step's drafts.
    parallel: bool = False
    # Whether each position is fed the token after its own, as in EAGLE.
    reads_ahead: bool = False
    # Whether it makes the most drafts that it can, or none, so that a lower K saves it nothing.
    always_drafts_all: bool = False
    # Whether it is told the answers of the requests that have ended.
    earlier_answers: bool = False
    # Whether it has layers with a recurrent state.
    recurrent: bool = False
    # Whether it can end each draft by its own confidence, given the planner's prices.
    can_trim: bool = False

    @property
    def catches_up(self) -> bool:
        """Whether it can fill in draft KV later. The target's features last only for their step."""
        return self.kv_cache and not self.target_features

    def extra_rows(self, k: int) -> int:
        """How many more rows than the target's a request has in the drafter's first pass."""
        if not (self.kv_cache and k):
            return 0
        return (k if self.parallel else 1) - self.reads_ahead


class Parts(NamedTuple):
    """What a drafter is built from."""

    spec: DraftSpec
    traits: DeviceTraits
    # The proposer, as vLLM's speculator: it holds the config, the model and the attention groups.
    speculator: Any
    sampler: DraftSampler | None


class Drafter:
    needs: ClassVar[Needs]
    # In the last step whose drafts it trimmed.
    work_done: DraftingDone | None = None

    def __init__(self, parts: Parts) -> None:
        self.options, self.traits = parts.spec.options, parts.traits

    def receive(self, plan: DraftPlan) -> None:
        """It is called in every step, even one that the drafter skips."""

    def add_request(self, req_index: int) -> None:
        """A new or resumed request has been given this index."""

    def prefill(self, context: DraftContext) -> None:
        """Takes in the earlier text that the plan says it has missed."""

    def draft(self, context: DraftContext, k: int) -> Tensor:
        """Takes in this step's tokens, and returns [requests, k] drafts. k may be 0."""
        raise NotImplementedError

    def profile(self, context: DraftContext, k: int) -> None:
        """Takes the memory of a step, so that vLLM can size the KV cache, which is not made yet."""
        self.draft(context, k)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        """Chooses the shapes to capture. It is called once the KV cache exists."""

    def capture(self) -> None:
        """Captures those shapes."""
