"""What the drafters that trim share. They read tokens on the host, which must cost no wait."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.worker.gpu.states import RequestState

from ...values import DraftCost, DraftPlan, Drafts
from ..step import DraftContext
from ..trimming import Draft


def texts_of(context: DraftContext, requests: RequestState) -> list[np.ndarray]:
    """Each ends with the token that was just sampled, unless its prompt is unfinished."""
    tokens, lengths = requests.all_token_ids.gpu.numpy(), requests.total_len.gpu.numpy()
    return [tokens[index, : lengths[index]] for index in context.batch.idx_mapping_np.tolist()]


def collect(
    drafts: Sequence[Draft], context: DraftContext, plan: DraftPlan, cost: DraftCost
) -> Drafts:
    """vLLM's metrics count the tokens that are not -1."""
    tokens = [it.made[: it.length] + [-1] * (plan.num_drafts - it.length) for it in drafts]
    lengths = {name: it.length for name, it in zip(context.batch.req_ids, drafts, strict=True)}
    return Drafts(torch.tensor(tokens), lengths, cost)
