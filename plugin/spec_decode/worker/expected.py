"""Lays the tokens that the scheduler's sources expect over the drafter's, with no wait."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from ..values import Expected


def lay_over(
    drafts: Tensor, expected: Mapping[str, Expected], requests: RequestState, vocab_size: int
) -> None:
    """drafts: [request indices, the most drafts]. One whose text has strayed keeps its own."""
    size = max(len(it.tokens) for it in expected.values())
    table = np.full((len(expected), 2 + size + 1), -1)
    for row, (name, (_, tokens, position)) in zip(table, expected.items(), strict=True):
        row[: 2 + len(tokens)] = requests.req_id_to_index[name], position, *tokens
    on_device = async_tensor_h2d(table, drafts.device, torch.int64)
    indices, positions, tokens = on_device[:, 0], on_device[:, 1], on_device[:, 2:]

    # The first column is for the text's newest token, and the others for the drafts.
    newest = requests.total_len.gpu[indices] - 1 - positions
    columns = newest[:, None] + torch.arange(1 + drafts.shape[1], device=drafts.device)
    found = tokens.gather(1, columns.clamp(0, size))
    follows = found[:, :1] == requests.last_sampled_tokens[indices]
    laid = torch.where(follows & (found[:, 1:] >= 0), found[:, 1:], drafts[indices])
    # Any of them may be verified, so each needs an embedding. A prompt may hold ids that have none.
    drafts[indices] = laid.clamp(0, vocab_size - 1)
