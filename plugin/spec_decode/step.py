"""What a drafter is given for one step."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.states import RequestState

    from .planning.values import DraftPlan


class DraftContext(NamedTuple):
    """The target has run, and the acceptance rule has judged its drafts."""

    plan: DraftPlan
    # The target's rows in this step.
    batch: InputBatch
    # Every request's tokens. `batch.idx_mapping` gives each request's index in it.
    requests: RequestState
    # [requests]: the token that follows the accepted ones. It was just sampled, or, in the middle
    # of a prompt, it is the prompt's next.
    next_tokens: Tensor
    # [requests]: the tokens that this step added to the text, and the drafts that it rejected.
    num_sampled: Tensor
    num_rejected: Tensor
    # [target rows, hidden size]: after the last norm, and after each layer that was asked for.
    hidden_states: Tensor
    aux_hidden_states: list[Tensor]
    # Whether vLLM made the batch up, to warm up or to measure memory.
    is_dummy: bool

    @property
    def num_kept(self) -> Tensor:
        """[requests]: the target rows that hold a token of the text, and not a rejected draft."""
        if not self.batch.has_prefill:
            return self.num_sampled
        return self.batch.query_start_loc[: self.batch.num_reqs + 1].diff() - self.num_rejected

    @property
    def target_states(self) -> list[Tensor]:
        """The hidden states in the order of the target's layers, without a graph's spare rows."""
        layers = *self.aux_hidden_states, self.hidden_states
        return [states[: self.batch.num_tokens] for states in layers]
