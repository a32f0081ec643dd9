"""Moves a hybrid model's recurrent state between cache blocks with `batch_memcpy`.

`context` is vLLM's MambaSpecDecodeGPUContext, which holds the address and layout of each
layer's state. Nothing here waits for the device: a request with nothing to move copies no bytes.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ops.recurrent import NULL_BLOCK
from .base import Patch


def _move(
    context: Any, requests: Tensor, moves: Tensor, source: Tensor, destination: Tensor, skip: Tensor
) -> None:
    """Where `moves`, copies each state from one column of the request's block table to another.

    Under speculation, a layer stores a state for each draft, and the one to copy is that after
    `skip` accepted drafts. A convolution has it `skip` tokens into the same block. A temporal (SSM)
    state has it `skip` columns further on.
    """
    moves, skip = (moves & (requests >= 0))[:, None], skip[:, None]
    convolves = context.state_conv_widths > 0
    columns = torch.stack(
        torch.broadcast_tensors(source[:, None] + skip * ~convolves, destination[:, None])
    )

    # The context has only the block tables' addresses, so entries are fetched by copying too.
    tables = context.block_table_ptrs[context.state_group_indices]
    entries = tables + 4 * (requests[:, None].long() * context.block_table_stride_req + columns)
    blocks = torch.full_like(entries, NULL_BLOCK, dtype=torch.int32)
    into = blocks.data_ptr() + 4 * torch.arange(blocks.numel(), device=blocks.device)
    ops.batch_memcpy(entries.flatten(), into, 4 * moves.expand_as(entries).flatten())

    token_bytes = context.state_inner_sizes * context.state_elem_sizes
    whole = token_bytes * context.state_conv_widths.clamp(min=1)
    skipped = skip * token_bytes * convolves
    old, new = context.state_base_addrs + blocks * context.state_block_strides
    sizes = (whole - skipped) * (blocks[1] != NULL_BLOCK)
    ops.batch_memcpy((old + skipped).flatten(), new.flatten(), sizes.flatten())


def before_step(
    context: Any, num_reqs: int, columns: Tensor, previous: Tensor, skips: Tensor, requests: Tensor
) -> None:
    """A request whose step ends in a new block takes its state there."""
    requests = requests[:num_reqs]
    source, destination = previous[requests], columns[requests]
    moves = (source >= 0) & (source != destination)
    _move(context, requests, moves, source, destination, skips[requests])


def after_step(
    context: Any,
    num_reqs: int,
    num_accepted: Tensor,
    columns: Tensor,
    num_computed: Tensor,
    requests: Tensor,
) -> None:
    """A request whose accepted tokens filled a block leaves that block's state for prefix hits."""
    requests = requests[:num_reqs]
    accepted, source, computed = num_accepted[requests], columns[requests], num_computed[requests]
    skip = accepted - 1 - computed % context.block_size
    destination = computed // context.block_size - 1
    in_place = (requests >= 0) & (skip >= 0) & (source == destination)
    _move(context, requests, (skip >= 0) & ~(in_place & (skip == 0)), source, destination, skip)
    # A state that was shifted within its block now starts at the accepted token.
    num_accepted.index_add_(0, requests.clamp(min=0), (1 - accepted) * in_place)


def _patch(method: str, parameters: str, replacement: Any) -> Patch:
    return Patch(
        name=f"state_copies.{replacement.__name__}",
        target=f"vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext.{method}",
        parameters=("self", "num_reqs", *parameters.split(), "idx_mapping"),
        backends=("cpu", "ascend"),
        why="vLLM fuses these copies into Triton kernels, which each device must replace.",
        remove_when="vLLM separates choosing the copies from making them.",
        replace=lambda _: replacement,
        process="worker",
    )


BEFORE_STEP = _patch("run_fused_precopy", "state_idx_gpu src_col_gpu token_bias_gpu", before_step)
AFTER_STEP = _patch(
    "run_fused_postprocess_align",
    "num_accepted_tokens_gpu state_idx_gpu new_num_computed_tokens_gpu",
    after_step,
)
LAYOUT = Patch(
    name="state_copies.layout",
    target="vllm.model_executor.layers.mamba.mamba_utils:get_conv_state_layout",
    parameters=(),
    backends=("cpu", "ascend"),
    why="A variable can put a convolution's tokens innermost, which only suits CUDA's kernels.",
    remove_when="A layer can choose the layout of its state.",
    replace=lambda _: lambda: "SD",
)
