"""Log-probabilities, ranks and other readings of the logits."""

from typing import Any

import torch
from torch import Tensor

from .implementation import Array, replaces, spans


@replaces("gpu.sample.logprob._topk_log_softmax_kernel", ignores="topk vocab_size TOPK_BLOCK_SIZE")
def topk_log_softmax(grid: Any, output: Tensor, logits: Tensor, topk_ids: Array) -> None:
    # A row at a time: a prompt's logits are too large to copy whole.
    for row, tokens in enumerate(topk_ids):
        output[row] = torch.log_softmax(logits[row], dim=0, dtype=torch.float32)[tokens]


@replaces("gpu.sample.logprob._ranks_kernel", ignores="vocab_size")
def ranks(grid: Any, output: Array, logits: Tensor, token_ids: Array) -> None:
    for row, token in enumerate(token_ids):
        output[row] = (logits[row] >= logits[row, token]).count_nonzero()


@replaces("gpu.sample.logprob._fill_logprob_token_ids_kernel", ignores="PADDED_COLS")
def fill_logprob_token_ids(
    grid: Any,
    out_token_ids: Array,
    out_valid_mask: Array,
    sampled_token_ids: Array,
    topk_indices: Array,
    expanded_idx_mapping: Array,
    num_per_req_token_ids: Array,
    per_req_token_ids: Array,
    NUM_TOPK: int,
) -> None:
    out_token_ids[:, 0], out_valid_mask[:, 0] = sampled_token_ids, True
    for row, req_index in enumerate(expanded_idx_mapping):
        count = num_per_req_token_ids[req_index] or NUM_TOPK
        if count:
            source = (
                per_req_token_ids[req_index]
                if num_per_req_token_ids[req_index]
                else topk_indices[row]
            )
            out_token_ids[row, 1 : count + 1], out_valid_mask[row, 1 : count + 1] = (
                source[:count],
                True,
            )


@replaces("gpu.sample.prompt_logprob._prompt_logprobs_token_ids_kernel")
def prompt_logprobs_token_ids(
    grid: Any,
    prompt_logprobs_token_ids: Array,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> None:
    prompt_logprobs_token_ids[:] = 0  # A row at the model's last position has no token after it.
    for req_index, rows in zip(idx_mapping, spans(query_start_loc, len(idx_mapping)), strict=True):
        following = all_token_ids[req_index, num_computed_tokens[req_index] + 1 :][
            : rows.stop - rows.start
        ]
        prompt_logprobs_token_ids[rows][: len(following)] = following


@replaces("gpu.metrics.logits._num_nans_kernel", ignores="vocab_size")
def num_nans(grid: Any, logits: Tensor, num_nans: Array) -> None:
    num_nans[:] = logits.isnan().sum(dim=1)
