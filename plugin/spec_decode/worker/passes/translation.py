"""Lets a pass take and give the target's tokens, whatever the drafter's own are.

Nothing here waits for the device, so a graph can hold it.
"""

import numpy as np
import torch
from torch import Tensor

from ...config.token_map import NONE, TokenMap


class SameTokens:
    def __init__(self, mask: int, vocab_size: int) -> None:
        # What a layout writes for a mask.
        self.mask, self.last_token = mask, vocab_size - 1

    def inputs(self, tokens: Tensor) -> Tensor:
        """A prompt may hold ids that the drafter lacks: the target's padding, or an image's."""
        return tokens.clamp_(max=self.last_token)

    def logits(self, own: Tensor) -> Tensor:
        return own


class OtherTokens(SameTokens):
    """The tables have a spare token after the target's: a mask to read, and no match to give."""

    def __init__(self, mask: int, token_map: TokenMap, like: Tensor) -> None:
        """like: the buffer of a pass's tokens."""
        spare = len(token_map.inputs)
        super().__init__(spare, spare + 1)
        shared = np.flatnonzero(token_map.outputs != NONE)
        starts = np.where(token_map.starts == NONE, spare, token_map.starts)
        self.shared, self.columns, self.starts = (
            torch.tensor(it, dtype=torch.int64, device=like.device)
            for it in (shared, token_map.outputs[shared], starts)
        )
        self.table = like.new_tensor(np.append(token_map.inputs, mask))
        self.buffer = torch.zeros_like(like)

    def inputs(self, tokens: Tensor) -> Tensor:
        out = self.buffer[: len(tokens)]
        return torch.index_select(self.table, 0, super().inputs(tokens), out=out)

    def logits(self, own: Tensor) -> Tensor:
        """In the target's order, so that the drafter shares the noise of each token."""
        count, spare = len(own), self.mask
        logits = own.new_full((count, spare + 1), -torch.inf)
        logits.scatter_(
            1, self.shared.expand(count, -1), own.gather(1, self.columns.expand(count, -1))
        )
        # The target may lack the likeliest token. It would then start with a part of it.
        best, token = own.max(1, keepdim=True)
        token = token.clamp(0, len(self.starts) - 1)  # Over NaN, a device may name any.
        return logits.scatter_(1, self.starts[token], best)[:, :spare]
