"""Drafts by copying from the request's own text, where that repeats."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.states import RequestState

# How far back to look, and the longest match that is told apart. Both trade time for matches.
WINDOW, LONGEST = 2048, 8
# After a match of so many tokens, the next is the same more often than not.
LIKELY = 3


def recent_text(requests: RequestState, indices: Tensor, max_length: int) -> Tensor:
    """[requests, at most WINDOW]: each request's last tokens, padded on the left with -1."""
    back = torch.arange(-min(max_length, WINDOW), 0, device=indices.device)
    positions = requests.total_len.gpu[indices][:, None] + back
    tokens = requests.all_token_ids.gpu[indices[:, None], positions.clamp(min=0)]
    return tokens.masked_fill(positions < 0, -1).long()


def match_lengths(spans: Tensor, ends: Tensor) -> Tensor:
    """How many of each span's last tokens equal those of `ends`. Padding matches nothing."""
    places = torch.arange(1, spans.shape[-1] + 1, dtype=torch.int32, device=spans.device)
    return len(places) - (((spans != ends) | (ends < 0)) * places).amax(-1)


def continuation(text: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Finds the longest earlier match of each text's end, and the latest of several.

    Returns the [requests, count] tokens that followed it, and the match's length, [requests, 1].
    Tokens that run into the end of the text start over, as a repeating passage would.
    """
    width = text.shape[1]
    # spans[:, i] holds the tokens that lead up to text[:, i]. The last span is the text's end.
    spans = F.pad(text, (LONGEST, 0), value=-1).unfold(1, LONGEST, 1)
    lengths = match_lengths(spans[:, :-1], spans[:, -1:])
    best = (lengths * width + torch.arange(width, device=text.device)).amax(1, keepdim=True)
    start = best % width
    following = start + torch.arange(count, device=text.device) % (width - start)
    return text.gather(1, following), best // width


def latest_on_host(text: np.ndarray) -> tuple[np.ndarray, int]:
    """All that followed a long, late match of one text's end, and about how long that match is."""
    data, size = text.tobytes(), text.itemsize
    for length in (16, 8, 5, 3, 2, 1):
        start, offset = divmod(data.rfind(data[-length * size :], 0, -size), size)
        if start >= 0 and not offset:  # Bytes can also match across the edges of tokens.
            return text[start + length :], length
    return text[:0], 0
