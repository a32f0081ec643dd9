"""PARD's training layout (arXiv:2504.18583): the draft passes of a whole answer, as one pass.

The row at depth d and position p sees the real tokens up to p - d, its anchor, and that anchor's
masks up to itself. It predicts token p + 1. Real tokens have depth 0.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from .examples import Example


class Rows(NamedTuple):
    """Each field has an entry a row. The real rows come first, so a position indexes its own."""

    tokens: Tensor
    positions: Tensor
    depths: Tensor
    labels: Tensor

    def visible(self) -> Tensor:
        """[rows, rows]: whether the first attends to the second."""
        anchors = self.positions - self.depths
        real = (self.depths == 0) & (self.positions <= anchors[:, None])
        return real | (anchors == anchors[:, None]) & (self.depths <= self.depths[:, None])


def lay_out(example: Example, num_drafts: int, mask_token: int, rng: random.Random | None) -> Rows:
    """With `rng`, each depth keeps only a share of its rows, and a kept row keeps its chain."""
    text = example.prompt + example.answer
    end = len(text) - 1
    anchors = list(range(len(example.prompt), end))
    if rng:
        rng.shuffle(anchors)
    places = [(position, 0) for position in range(end)]
    for depth in range(1, num_drafts):
        kept = anchors[: round(len(anchors) * max(0.7**depth, 0.2))] if rng else anchors
        places += [(anchor + depth, depth) for anchor in kept if anchor + depth < end]
    positions, depths = torch.tensor(places).T
    tokens = torch.tensor(text)
    inputs = torch.where(depths == 0, tokens[positions], mask_token)
    return Rows(inputs, positions, depths, tokens[positions + 1])
