"""The arguments of accelerator kernels, after refusing any tensor that they would misread.

Each function takes an op's arguments, and returns the fields of its structure in csrc/.
"""

from typing import Any

import torch
from torch import Tensor, int32, int64

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The most logits that one block reads: enough to hide its merging, and few enough to fill a GPU.
CHUNK = 32768
BLOCKS_AN_SM = 3  # kBlocksAnSm in csrc/cuda/memcpy.cu.
NPU_CORES = 40  # kVectorCores in csrc/ascend/kernels.asc.

Fields = dict[str, Any]


def _tensors(**wanted: tuple[Any, ...]) -> Fields:
    """Each value is a tensor or None, then its dtype and its sizes."""
    device = next(iter(wanted.values()))[0].device
    for name, (tensor, dtype, *shape) in wanted.items():
        if tensor is None:
            continue
        has_stride = name in ("logits", "block_table")
        dense = tensor.stride(-1) == 1 if has_stride else tensor.is_contiguous()
        if not (dense and (tensor.device, tensor.dtype, [*tensor.shape]) == (device, dtype, shape)):
            raise ValueError(
                f"A device kernel was called wrongly: {name} must be contiguous {dtype} {shape} on "
                f"{device}, but is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"strides {tensor.stride()}."
            )
    return {name: tensor for name, (tensor, *_) in wanted.items()}


def batch_memcpy(sources: Tensor, destinations: Tensor, sizes: Tensor) -> Fields:
    count, num_blocks = len(sizes), 3 if sizes.is_cpu else NPU_CORES  # On a CPU, this is a test.
    if sizes.is_cuda:
        num_blocks = (
            BLOCKS_AN_SM * torch.cuda.get_device_properties(sizes.device).multi_processor_count
        )
    return _tensors(
        sources=(sources, int64, count),
        destinations=(destinations, int64, count),
        sizes=(sizes, int64, count),
    ) | {"count": count, "num_blocks": num_blocks}


def lay_out_draft(
    input_ids: Tensor,
    positions: Tensor,
    source_rows: Tensor,
    slot_mapping: Tensor,
    seq_lens: Tensor,
    sample_indices: Tensor,
    query_start_loc: Tensor,
    first_positions: Tensor,
    source_ids: Tensor,
    source_starts: Tensor,
    num_kept: Tensor,
    next_tokens: Tensor,
    mask_token_id: int,
    shift: int,
    block_table: Tensor,
    block_size: int,
) -> Fields:
    num_rows, (num_reqs, num_drafts) = len(input_ids), sample_indices.shape
    if block_size < 1 or shift not in (0, 1):
        raise ValueError("A device kernel was called wrongly: block_size or shift is out of range.")
    return _tensors(
        input_ids=(input_ids, int32, num_rows),
        positions=(positions, int64, num_rows),
        source_rows=(source_rows, int32, num_rows),
        slot_mapping=(slot_mapping, int64, num_rows),
        seq_lens=(seq_lens, int32, num_reqs),
        sample_indices=(sample_indices, int64, num_reqs, num_drafts),
        query_start_loc=(query_start_loc, int32, num_reqs + 1),
        first_positions=(first_positions, int64, num_reqs),
        source_ids=(source_ids, int32, len(source_ids)),
        source_starts=(source_starts, int32, num_reqs),
        num_kept=(num_kept, int32, num_reqs),
        next_tokens=(next_tokens, int64, num_reqs),
        block_table=(block_table[:num_reqs], int32, num_reqs, block_table.shape[-1]),
    ) | {
        "num_reqs": num_reqs,
        "num_rows": num_rows,
        "num_sources": len(source_ids),
        "num_drafts": num_drafts,
        "mask_token_id": mask_token_id,
        "shift": shift,
        "block_size": block_size,
        "table_width": block_table.shape[1],
        "table_stride": block_table.stride(0),
    }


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
) -> Fields:
    (num_reqs, width), (num_rows, vocab_size) = sampled.shape, logits.shape
    dtype = logits.dtype if logits.dtype in DTYPES else DTYPES[0]
    num_chunks = -(-vocab_size // CHUNK)
    return _tensors(
        sampled=(sampled, int64, num_reqs, max(1, width)),
        num_sampled=(num_sampled, int32, num_reqs),
        logits=(logits, dtype, num_rows, max(1, vocab_size)),
        inputs=(inputs, int32, num_rows),
        cu_num_logits=(cu_num_logits, int32, num_reqs + 1),
        samples=(samples, int64, num_rows),
        typical=(typical, torch.bool, num_reqs),
    ) | {
        "summaries": logits.new_empty(num_rows, num_chunks, 4, dtype=torch.float32),
        "num_reqs": num_reqs,
        "num_rows": num_rows,
        "width": width,
        "vocab_size": vocab_size,
        "stride": logits.stride(0),
        "num_chunks": num_chunks,
        "dtype": DTYPES.index(dtype),
        "threshold": float(threshold),
        "alpha": float(alpha),
    }
