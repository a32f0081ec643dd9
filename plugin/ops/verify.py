"""Deciding how many drafts to accept."""

import torch
from torch import Tensor

from .registry import op


@op("sampled", "num_sampled")
def verify(
    sampled: Tensor,
    num_sampled: Tensor,
    logits: Tensor,
    inputs: Tensor,
    cu_num_logits: Tensor,
    samples: Tensor | None,
    typical: Tensor | None,
    threshold: float,
    alpha: float,
) -> None:
    """Accepts each request's tokens up to and including the first that differs from its draft.

    A row's token is its sample. Under typical acceptance it is the draft instead, if
    p(draft) > min(threshold, alpha * exp(-entropy(p))). That never holds for a draft outside the
    vocabulary, or in a row that has a NaN or no finite logit.

    Written:
        sampled: [requests, K + 1] int64, the tokens accepted and then -1.
        num_sampled: [requests] int32.
    Read:
        logits: [rows, vocabulary], with the sampling options applied.
        inputs: [rows] int32, the token fed to each row, so the draft for row i is inputs[i + 1].
        cu_num_logits: [requests + 1] int32, where each request's rows start. Each has 1 to K + 1.
        samples: [rows] int64, or None for each row's first best token. NaN beats any number.
        typical: [requests] bool, or None for no request.
    """
    if samples is None:
        samples = logits.argmax(dim=1)
    depth = torch.arange(sampled.shape[1], device=sampled.device)
    last = cu_num_logits[1:, None] - 1
    rows = torch.minimum(cu_num_logits[:-1, None] + depth, last)
    drafts = torch.where(rows < last, inputs[torch.minimum(rows + 1, last)], -1)
    chosen = samples[rows]
    if typical is not None:
        p = logits.softmax(dim=1, dtype=torch.float32)
        thresholds = (alpha * torch.exp(-torch.special.entr(p).sum(dim=1))).clamp(max=threshold)
        tokens = drafts.clamp(0, logits.shape[1] - 1)
        likely = typical[:, None] & (tokens == drafts) & (p[rows, tokens] > thresholds[rows])
        chosen = torch.where(likely, drafts, chosen)
    num_sampled.copy_((chosen == drafts).cumprod(dim=1).sum(dim=1) + 1)
    sampled.copy_(torch.where(depth < num_sampled[:, None], chosen, -1))
