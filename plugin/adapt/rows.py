"""PARD's training layout (arXiv:2504.18583): the draft passes of a whole answer, as one pass.

The row at depth d and position p sees the real tokens up to p - d, its anchor, and that anchor's
masks up to itself. It predicts token p + 1. Real tokens have depth 0, and a sequential drafter
has no others.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from .examples import Example

# Depth d keeps a share max(KEEP_RATE ** d, MIN_KEPT) of its rows, as in the paper. Lower is faster.
KEEP_RATE, MIN_KEPT = 0.7, 0.2
NO_LABEL = -1


class Rows(NamedTuple):
    """Each field is [rows]. Real tokens come first, so the one at position p is row p."""

    tokens: Tensor
    positions: Tensor
    depths: Tensor
    labels: Tensor

    def visible(self) -> Tensor:
        """The attention mask, [query rows, key rows]."""
        anchors = self.positions - self.depths
        real = (self.depths == 0) & (self.positions <= anchors[:, None])
        return real | (anchors == anchors[:, None]) & (self.depths <= self.depths[:, None])


def lay_out(example: Example, num_drafts: int, mask_token: int, rng: random.Random | None) -> Rows:
    """With `rng`, deeper masks are dropped at random. A kept one keeps the masks before it."""
    text = example.prompt + example.answer
    end = len(text) - 1
    anchors = list(range(len(example.prompt), end))
    if rng:
        rng.shuffle(anchors)
    places = [(position, 0) for position in range(end)]
    for depth in range(1, num_drafts):
        share = max(KEEP_RATE**depth, MIN_KEPT) if rng else 1
        kept = anchors[: round(len(anchors) * share)]
        places += [(anchor + depth, depth) for anchor in kept if anchor + depth < end]
    positions, depths = torch.tensor(places).T
    tokens = torch.tensor(text)
    inputs = torch.where(depths == 0, tokens[positions], mask_token)
    tokens[[len(example.prompt) + place for place in example.stand_ins]] = NO_LABEL
    return Rows(inputs, positions, depths, tokens[positions + 1])
