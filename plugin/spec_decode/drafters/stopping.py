"""Ends one greedy request's sequential draft early, once further passes would add little.

The target still scores K rows. Where its step is bound by memory they cost far less than passes do.
"""

import torch
from torch import Tensor

from . import repeats

# A draft goes on while the drafter gives the whole of it at least this probability.
SURE_ENOUGH = 0.2
# After a repeat of so many tokens, what followed last time is about as good as a pass.
SHORTEST_REPEAT = 5


class EarlyStop:
    def __init__(self, text: Tensor | None) -> None:
        """text: [1, length], the request's last tokens, or None to copy nothing."""
        self.text, self.confidence = text, 1.0

    def rest_of_draft(self, drafts: Tensor, logits: Tensor | None, count: int) -> Tensor | None:
        """The `count` tokens that complete `drafts`, or None to go on. logits: the last draft's."""
        if self.text is not None:
            copied, length = repeats.continuation(torch.cat([self.text, drafts], 1), count)
            if length >= SHORTEST_REPEAT:
                return copied
        if logits is not None:
            self.confidence *= float(logits.softmax(-1, torch.float32).max())
        # The rows are scored either way, so any token will do.
        return drafts[:, -1:].repeat(1, count) if self.confidence < SURE_ENOUGH else None
