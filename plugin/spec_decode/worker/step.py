"""What a drafter is given for one step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch


@dataclass(frozen=True)
class DraftContext:
    """The target has run, and the acceptance rule has judged its drafts.

    The fields are the arguments of vLLM's `propose`, in their order.
    """

    # The target's tokens in this step. `batch.idx_mapping` gives each request's index.
    batch: InputBatch
    attn_metadata: dict[str, Any]
    slot_mappings: dict[str, Tensor]
    # [target tokens, hidden size]: after the last norm, and after each layer that was asked for.
    hidden_states: Tensor
    aux_hidden_states: list[Tensor] | None
    # [requests]: the tokens that this step added to the text, and the drafts that it rejected.
    num_sampled: Tensor
    num_rejected: Tensor
    # These four are by request index.
    last_sampled: Tensor
    next_prefill_tokens: Tensor
    temperature: Tensor
    seeds: Tensor
    dp_sync_state: Any
    # Whether vLLM made the batch up, and whether it did so before there was a KV cache.
    is_dummy: bool
    lacks_kv_cache: bool
    mm_inputs: Any
    # Whether it did so to measure memory.
    is_profile: bool

    @property
    def vllm_arguments(self) -> list[Any]:
        return [getattr(self, name) for name in self.__dataclass_fields__]

    @cached_property
    def next_tokens(self) -> Tensor:
        """[requests]: the token that follows the accepted ones.

        It was just sampled, or, in the middle of a prompt, it is the prompt's next.
        """
        indices = self.batch.idx_mapping
        sampled = self.last_sampled[indices, 0]
        if not self.batch.has_prefill:
            return sampled
        return torch.where(self.num_sampled > 0, sampled, self.next_prefill_tokens[0, indices])

    @property
    def num_kept(self) -> Tensor:
        """[requests]: how many of the target's tokens are text, and not rejected drafts."""
        if not self.batch.has_prefill:
            return self.num_sampled
        return self.batch.query_start_loc[: self.batch.num_reqs + 1].diff() - self.num_rejected

    @property
    def target_states(self) -> list[Tensor]:
        """The hidden states in the order of the target's layers, without a graph's padding."""
        layers = *(self.aux_hidden_states or ()), self.hidden_states
        return [states[: self.batch.num_tokens] for states in layers]
