"""Deciding how many drafts to keep."""

import torch
from torch import Tensor

from .registry import op


@op("sampled", "num_sampled")
def accept_matching(
    sampled: Tensor, num_sampled: Tensor, samples: Tensor, inputs: Tensor, cu_num_logits: Tensor
) -> None:
    """Keeps each request's samples up to and including the first that its draft did not guess.

    Written:
        sampled: [requests, K + 1], the samples kept and then -1.
        num_sampled: [requests].
    Read:
        samples: [rows], the target's choice at each scored row.
        inputs: [rows], the token fed to each row, so the draft for row i is inputs[i + 1].
        cu_num_logits: [requests + 1], where each request's rows start. Each has at least one.
    """
    depth = torch.arange(sampled.shape[1], device=sampled.device)
    last = cu_num_logits[1:, None] - 1
    rows = torch.minimum(cu_num_logits[:-1, None] + depth, last)
    chosen = samples[rows]
    guessed = (rows < last) & (chosen == inputs[torch.minimum(rows + 1, last)])
    num_sampled.copy_(guessed.cumprod(dim=1).sum(dim=1) + 1)
    sampled.copy_(torch.where(depth < num_sampled[:, None], chosen, -1))


@op("samples")
def prefer_typical(
    samples: Tensor, logits: Tensor, drafts: Tensor, threshold: float, alpha: float
) -> None:
    """Replaces a row's sample with its draft if p(draft) > min(threshold, alpha * exp(-entropy)).

    samples, drafts: [rows]. A draft outside the vocabulary, such as -1, is never taken.
    logits: [rows, vocabulary]. A row with a NaN, or with no finite logit, takes no draft.
    """
    p = logits.softmax(dim=1, dtype=torch.float32)
    bar = (alpha * torch.exp(-torch.special.entr(p).sum(dim=1))).clamp(max=threshold)
    tokens = drafts.clamp(0, logits.shape[1] - 1).long()
    typical = (tokens == drafts) & (p.gather(1, tokens[:, None])[:, 0] > bar)
    samples.copy_(torch.where(typical, tokens, samples))
