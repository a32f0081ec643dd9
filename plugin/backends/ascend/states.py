"""Moves recurrent states between their pages and the dense tensors that operators take.

torch_npu would first make a contiguous copy of a whole cache to index it, so `batch_memcpy` does
the indexing. Nothing here waits for the device.
"""

import functools

import torch
from torch import Tensor

from ... import ops
from ...ops.recurrent import NULL_BLOCK

# vLLM counts what it clears in 32-bit words.
WORD = 4


@functools.cache
def _zeros(size: int, device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _addresses(states: Tensor, indices: Tensor) -> Tensor:
    return indices * (states.stride(0) * states.itemsize) + states.data_ptr()


def fetch(into: Tensor, places: Tensor, states: Tensor, blocks: Tensor) -> Tensor:
    """into[places] = states[blocks], where the null block gives zeros. Indices are int64."""
    size = states[0].nbytes
    zeros = _zeros(size, states.device).data_ptr()
    sources = _addresses(states, blocks).masked_fill(blocks == NULL_BLOCK, zeros)
    ops.batch_memcpy(sources, _addresses(into, places), torch.full_like(blocks, size))
    return into


def store(states: Tensor, blocks: Tensor, new: Tensor, places: Tensor) -> None:
    """states[blocks] = new[places], except to the null block."""
    sizes = (blocks != NULL_BLOCK) * states[0].nbytes
    ops.batch_memcpy(_addresses(new, places), _addresses(states, blocks), sizes)


def zero_kv_blocks(
    grid: tuple[int, ...],
    seg_addrs: Tensor,
    seg_block_strides: Tensor,
    seg_page_sizes: Tensor,
    block_ids: Tensor,
    BLOCK_SIZE: int,
) -> None:
    """In place of vLLM's kernel, clears attention blocks that may have held states."""
    starts = (seg_addrs.view(torch.int64) + WORD * seg_block_strides * block_ids[:, None]).flatten()
    zeros = _zeros(WORD * grid[2] * BLOCK_SIZE, block_ids.device).data_ptr()
    sizes = (WORD * seg_page_sizes).repeat(len(block_ids))
    ops.batch_memcpy(torch.full_like(starts, zeros), starts, sizes)
