"""Takes a parallel drafter's later drafts from the request's own text, where that repeats.

A mask cannot see the drafts before it, so it is poor at copying. The first draft has no mask before
it, and so it helps to find the passage.
"""

import torch
from torch import Tensor

# How far back to look, and the shortest and longest match that are told apart.
WINDOW = 2048
SHORTEST, LONGEST = 3, 8


def follow(drafts: Tensor, text: Tensor) -> None:
    """Rewrites drafts[:, 1:] after the longest match, or the latest of several.

    text: [requests, width], each request's last tokens, padded on the left with -1.
    """
    count = drafts.shape[1] - 1
    padding = drafts.new_full((len(drafts), LONGEST + count), -1)
    text = torch.cat([padding, text.to(drafts.dtype), drafts[:, :1]], 1)
    spans = text.unfold(1, LONGEST, 1)
    same = (spans[:, :-count] == spans[:, -1:]) & (spans[:, -1:] >= 0)
    lengths = same.flip(-1).int().cumprod(-1).sum(-1)
    width = lengths.shape[1]
    best = (lengths * width + torch.arange(width, device=text.device)).amax(1, keepdim=True)
    after = best % width + LONGEST + torch.arange(count, device=text.device)
    drafts[:, 1:] = torch.where(best // width >= SHORTEST, text.gather(1, after), drafts[:, 1:])
