"""Log-probabilities, ranks and other readings of the logits."""

from typing import Any

import torch
from torch import Tensor

from .twin import Array, replaces, spans


@replaces("gpu.sample.logprob._topk_log_softmax_kernel")
def topk_log_softmax(
    grid: Any, out: Tensor, logits: Tensor, _stride: int, token_ids: Array, *_sizes: int, **_: Any
) -> None:
    # A row at a time: a prompt's logits are too large to copy whole.
    for row, tokens in enumerate(token_ids):
        out[row] = torch.log_softmax(logits[row], dim=0, dtype=torch.float32)[tokens]


@replaces("gpu.sample.logprob._ranks_kernel")
def ranks(
    grid: Any, out: Array, logits: Tensor, _stride: int, token_ids: Array, _vocab: int, **_: Any
) -> None:
    for row, token in enumerate(token_ids):
        out[row] = (logits[row] >= logits[row, token]).count_nonzero()


@replaces("gpu.sample.logprob._fill_logprob_token_ids_kernel")
def fill_logprob_token_ids(
    grid: Any,
    token_ids: Array,
    _ids_stride: int,
    valid: Array,
    _valid_stride: int,
    sampled: Array,
    top_ids: Array,
    _top_stride: int,
    req_indices: Array,
    num_requested: Array,
    requested_ids: Array,
    _requested_stride: int,
    NUM_TOPK: int,
    **_: Any,
) -> None:
    token_ids[:, 0], valid[:, 0] = sampled, True
    for row, req_index in enumerate(req_indices):
        count = num_requested[req_index] or NUM_TOPK
        if count:
            source = requested_ids[req_index] if num_requested[req_index] else top_ids[row]
            token_ids[row, 1 : count + 1], valid[row, 1 : count + 1] = source[:count], True


@replaces("gpu.sample.prompt_logprob._prompt_logprobs_token_ids_kernel")
def prompt_logprobs_token_ids(
    grid: Any,
    out: Array,
    query_start_loc: Array,
    req_indices: Array,
    num_computed: Array,
    all_token_ids: Array,
    _stride: int,
    **_: Any,
) -> None:
    out[:] = 0  # A row at the model's last position has no token after it.
    for req_index, rows in zip(req_indices, spans(query_start_loc, len(req_indices)), strict=True):
        following = all_token_ids[req_index, num_computed[req_index] + 1 :][
            : rows.stop - rows.start
        ]
        out[rows][: len(following)] = following


@replaces("gpu.metrics.logits._num_nans_kernel")
def num_nans(grid: Any, logits: Tensor, _stride: int, out: Array, _vocab: int, **_: Any) -> None:
    out[:] = logits.isnan().sum(dim=1)
