"""N-gram drafting: vLLM's own, which copies what followed the last match in the request's text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .base import Drafter, Needs, Parts

if TYPE_CHECKING:
    from torch import Tensor

    from ..step import DraftContext


class Lookup(Drafter):
    needs = Needs(kv_cache=False)

    def __init__(self, parts: Parts) -> None:
        from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

        super().__init__(parts)
        owner = parts.speculator
        self.ngram = NgramGPUSpeculator(owner.vllm_config, owner.device, owner.requests)

    def draft(self, context: DraftContext, k: int) -> Tensor:
        drafts = self.ngram.propose(
            context.batch,
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=context.hidden_states,
            aux_hidden_states=None,
            num_sampled=context.num_sampled,
            num_rejected=context.num_rejected,
            last_sampled=context.requests.last_sampled_tokens,
            next_prefill_tokens=None,
            temperature=None,
            seeds=None,
            dummy_run=context.is_dummy,
        )
        return drafts[:, :k]
