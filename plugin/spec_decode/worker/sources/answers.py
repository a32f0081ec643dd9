"""Expects what followed the end of a request's text in an earlier answer.

A request sees only the answers of its own scope: see `scheduling/answers.py`.
"""

import functools

import numpy as np
import torch
from vllm.config import SpeculativeConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from ...values import DraftPlan
from ..step import DraftContext
from .base import Source
from .matching import Match, best_match
from .repeats import recent_text

# Each position of an answer is indexed by so many tokens before it. A longer key finds an older
# answer that matches better than the latest.
KEY_LENGTHS = (2, 4, 8, 16)


@functools.lru_cache(maxsize=1024)
def _weights(scope: int) -> np.ndarray:
    """[keys, tokens]: a key's hash is a weighted sum of its tokens, small enough not to overflow.

    All scopes share the index. With the same weights, a client could tell another's tokens from
    which of its own entries they displace.
    """
    weights = np.random.default_rng(scope).integers(1, 2**31, (len(KEY_LENGTHS), KEY_LENGTHS[-1]))
    return weights * (np.arange(-KEY_LENGTHS[-1], 0) >= -np.array(KEY_LENGTHS)[:, None])


class EarlierAnswers(Source):
    def __init__(
        self, requests: RequestState, spec: SpeculativeConfig, device: torch.device
    ) -> None:
        self.requests, self.device = requests, device
        size = spec.suffix_decoding_corpus_tokens * bool(spec.suffix_decoding_max_cached_requests)
        self.depth, self.end = spec.suffix_decoding_max_tree_depth, 0
        # A ring of answers, each followed by -1, and the scope of each token.
        self.corpus = torch.full((size + 1,), -1, dtype=torch.int32, device=self.device)
        self.scopes = torch.zeros_like(self.corpus, dtype=torch.int64)
        # From a key's hash to its latest position. A position is checked when it is used.
        self.index = self.corpus.new_zeros(len(KEY_LENGTHS) * size + 1)

    def receive(self, plan: DraftPlan) -> None:
        for scope, tokens in plan.answers if len(self.corpus) > 1 else ():
            text = np.array([*tokens, -1][-len(self.corpus) :])
            start = self.end if self.end + len(text) <= len(self.corpus) else 0
            self.end = start + len(text)
            async_tensor_h2d(text.astype(np.int32), out=self.corpus[start : self.end])
            self.scopes[start : self.end].fill_(scope)

            padded = np.pad(text[:-2], (KEY_LENGTHS[-1], 0), constant_values=-1)
            spans = np.lib.stride_tricks.sliding_window_view(padded, KEY_LENGTHS[-1])
            keys = spans @ _weights(scope).T
            # Of positions with one hash the last stays, so that every rank has the same index.
            places, order = np.unique(keys[::-1] % len(self.index), return_index=True)
            positions = start + len(keys) - 1 - order // len(KEY_LENGTHS)
            places, positions = async_tensor_h2d(np.stack([places, positions]), self.device)
            self.index[places] = positions.int()

    def expect(self, context: DraftContext, plan: DraftPlan) -> Match:
        batch, count = context.batch, plan.num_drafts
        text = recent_text(self.requests, batch.idx_mapping, max(self.depth, KEY_LENGTHS[-1]))
        own_scopes = [plan.scopes.get(name, 0) for name in batch.req_ids]
        scopes = async_tensor_h2d(own_scopes, self.device, torch.int64)
        weights = async_tensor_h2d(np.stack([_weights(it) for it in own_scopes]), self.device)
        keys = (text[:, None, -KEY_LENGTHS[-1] :] * weights).sum(-1)
        positions = self.index[keys % len(self.index)].long()
        offsets = torch.arange(-self.depth, count, device=self.device)
        around = (positions[..., None] + offsets) % len(self.corpus)
        tokens = self.corpus[around].masked_fill(self.scopes[around] != scopes[:, None, None], -1)
        before, after = tokens.split([self.depth, count], -1)

        before = before.masked_fill(after[..., :1] < 0, -1)  # That answer ended there.
        best, length = best_match(before, text[:, None, -self.depth :])
        found = after.gather(1, best[..., None].expand(-1, 1, count))[:, 0]
        return Match(found.masked_fill((found < 0).cumsum(1) > 0, -1), length)
