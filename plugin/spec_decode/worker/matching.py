"""Finds a repeat on the device: the longest recent match of the text's end.

The scheduler's sources search all of a text, but never know a step's newest tokens while it drafts.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.worker.gpu.states import RequestState

# The longest match that is told apart, and how far back one is looked for. Both trade time for
# matches.
LONGEST, WINDOW = 8, 2048
# After a match of so many tokens, the next is the same more often than not.
LIKELY = 3


class Match(NamedTuple):
    # [requests, count]: what followed it. Where nothing did, a token is -1.
    tokens: Tensor
    # [requests, 1]: how many tokens matched. The longer, the surer.
    length: Tensor


def recent_text(requests: RequestState, indices: Tensor, length: int) -> Tensor:
    """[requests, length]: each request's last tokens, padded on the left with -1."""
    back = torch.arange(-length, 0, device=indices.device)
    positions = requests.total_len.gpu[indices][:, None] + back
    tokens = requests.all_token_ids.gpu[indices[:, None], positions.clamp(min=0)]
    return tokens.masked_fill(positions < 0, -1).long()


def _best_match(spans: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the span whose last tokens match most of `end`'s, and how many those are.

    spans: [requests, candidates, size], and end: [requests, 1, size]. Of several that match as
    far, the last is taken. Padding, which is -1, matches nothing.
    """
    _, count, size = spans.shape
    places = torch.arange(1, size + 1, dtype=torch.int32, device=spans.device)
    lengths = size - (((spans != end) | (end < 0)) * places).amax(-1)
    best = (lengths * count + torch.arange(count, device=spans.device)).amax(1, keepdim=True)
    return best % count, best // count


def continuation(text: Tensor, count: int, longest: int = LONGEST) -> Match:
    """Matches the end of each text, which is padded on the left, against the rest of it.

    Tokens that run into the end of the text start over, as a repeating passage would.
    """
    # spans[:, i] holds the tokens that lead up to text[:, i]. The last span is the text's end.
    spans = F.pad(text, (longest, 0), value=-1).unfold(1, longest, 1)
    start, length = _best_match(spans[:, :-1], spans[:, -1:])
    following = start + torch.arange(count, device=text.device) % (text.shape[1] - start)
    return Match(text.gather(1, following), length)


def continuation_on_host(text: np.ndarray, count: int) -> tuple[list[int], int]:
    """The same for one text, at a fraction of the cost of torch's calls. With no match, nothing."""
    ends, length, start = np.flatnonzero(text[:-1] == text[-1]), 0, len(text)
    while len(ends) and length < LONGEST:
        length, start = length + 1, ends[-1] + 1
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-1 - length]]
    return (text[start : start + count].tolist() * count)[:count], length
