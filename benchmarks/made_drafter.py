"""A draft step on random weights of Llama-3.2-1B's shape, in plain torch, for `gpu.py` to time.

It has the work of a step (layout, layers, cache writes, attention, head) and none of vLLM's fusion.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_DRAFTS, CONTEXT, BLOCK_SIZE, HEAD_SIZE, GROUP = 8, 512, 16, 64, 4
LENGTH = CONTEXT + 2 * BLOCK_SIZE


class MadeDrafter:
    def __init__(
        self,
        implementations: Any,
        num_reqs: int,
        device: str,
        depth: int = 16,
        width: int = 2048,
        vocab_size: int = 128256,
    ) -> None:
        def made(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device) * shape[-1] ** -0.5

        self.implementations, self.width, kv_width = implementations, width, width // GROUP
        self.requests = torch.arange(num_reqs + 1, dtype=torch.int32, device=device)
        self.embedding, self.turns = made(vocab_size, width), made(LENGTH, 2, 1, HEAD_SIZE)
        sizes = [(width + 2 * kv_width, width), (width, width), (8 * width, width)]
        self.layers = [[made(*size) for size in (*sizes, (width, 4 * width))] for _ in range(depth)]
        self.caches = [made(num_reqs * LENGTH, 2 * kv_width) for _ in range(depth)]
        blocks = torch.arange(num_reqs * LENGTH // BLOCK_SIZE, dtype=torch.int32, device=device)
        self.block_table = blocks.view(num_reqs, -1)
        self.newest = torch.ones(num_reqs, dtype=torch.int64, device=device)

    def in_parallel(self) -> Tensor:
        """As in the engine, the target's K + 1 tokens come first."""
        return self._pass(self.newest, CONTEXT, NUM_DRAFTS + 1, NUM_DRAFTS)

    def in_sequence(self) -> Tensor:
        drafts = [self._pass(self.newest, CONTEXT, NUM_DRAFTS + 1, 1)]
        for position in range(CONTEXT + NUM_DRAFTS + 2, CONTEXT + 2 * NUM_DRAFTS + 1):
            drafts.append(self._pass(drafts[-1][:, 0], position, 0, 1))
        return torch.cat(drafts, dim=1)

    def _pass(self, tokens: Tensor, first: int, kept: int, count: int) -> Tensor:
        num_reqs, rows, small = len(tokens), kept + count, self.requests
        ids, sources = small.new_empty(2, num_reqs * rows)
        positions, slots = tokens.new_empty(2, num_reqs * rows)
        wanted = tokens.new_empty(num_reqs, count)
        written = ids, positions, sources, slots, small.new_empty(num_reqs), wanted
        old = small.new_ones(num_reqs * rows), small[:-1] * kept, small.new_full([num_reqs], kept)
        starts = small * rows, torch.full_like(tokens, first)
        self.implementations.lay_out_draft(
            *written, *starts, *old, tokens, 0, 0, self.block_table, BLOCK_SIZE
        )

        x, (cos, sin) = self.embedding[ids], self.turns[positions].unbind(1)
        seen = torch.arange(LENGTH, device=x.device) <= positions.view(num_reqs, 1, rows, 1)
        seen = seen.repeat(1, 1, GROUP, 1)
        for (qkv, out, up, down), cache in zip(self.layers, self.caches, strict=True):
            heads = F.linear(F.rms_norm(x, [self.width]), qkv).view(len(x), -1, HEAD_SIZE)
            turned = heads[:, : -self.width // GROUP // HEAD_SIZE]
            turned.copy_(turned * cos + turned.roll(HEAD_SIZE // 2, -1) * sin)
            cache.index_copy_(0, slots, heads.flatten(1)[:, self.width :])
            key, value = cache.view(num_reqs, LENGTH, 2, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4)
            # The query heads that share a key head go in as further rows.
            query = heads[:, : self.width // HEAD_SIZE].reshape(
                num_reqs, rows, -1, GROUP, HEAD_SIZE
            )
            mixed = F.scaled_dot_product_attention(
                query.movedim(1, 3).flatten(2, 3), key, value, seen
            )
            x = x + F.linear(mixed.unflatten(2, (GROUP, rows)).movedim(3, 1).reshape_as(x), out)
            gate, signal = F.linear(F.rms_norm(x, [self.width]), up).chunk(2, dim=1)
            x = x + F.linear(F.silu(gate) * signal, down)
        return F.linear(F.rms_norm(x[wanted], [self.width]), self.embedding).argmax(dim=2)
