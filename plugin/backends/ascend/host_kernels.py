"""Replaces those of vLLM's Triton kernels that are unsafe, refused or slow on Ascend.

Ascend's compiler keeps a mask only where it can turn it into a range of lanes. Otherwise a masked
load reads anyway, even a scalar one, and a masked store rewrites every lane. So the kernels here
clamp their addresses, and mask only by `lane < end`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from vllm.triton_utils.dispatcher import override_kernel_heuristics
from vllm.v1.worker.gpu.sample import gumbel, logit_bias, logprob, min_p
from vllm.v1.worker.gpu.sample.gumbel import _DRAFT_NOISE_SALT, _log1p_neg_stable, murmur3_uniform32
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as rejection

from ..base.host_kernels import IMPLEMENTATIONS
from ..base.host_kernels.implementation import Implementation, register
from .states import zero_kv_blocks

RUNNER = "vllm.v1.worker.gpu"
SAMPLE = f"{RUNNER}.sample"
WORD = tl.constexpr(2**32 - 1)
# The largest float32 that keeps 2 ** 31 steps below 1.
UNIFORM_STEP = tl.constexpr(4.6566127342e-10)
# A gather costs one scalar load for each lane, used or not, and most requests have a few tokens.
SLOTS_AT_ONCE = tl.constexpr(16)

Grid = tuple[int, ...]

# Safety.

# A second handle on vLLM's function, since registering a replacement rebinds the first everywhere.
_vllm_block_argmax = triton.jit(
    getattr(gumbel.gumbel_block_argmax, "fn", gumbel.gumbel_block_argmax)
)


@triton.jit
def _block_argmax(
    logits,
    block,
    mask,
    token_idx,
    expanded_idx_mapping,
    temp,
    seeds,
    pos,
    logits_cache,
    logits_cache_stride_0,
    logits_cache_stride_1,
    logits_cache_col,
    logits_cache_source,
    logits_cache_source_stride,
    logits_cache_row_mapping,
    vocab_size,
    IS_DRAFTING: tl.constexpr,
    APPLY_TEMPERATURE: tl.constexpr,
    USE_FP64: tl.constexpr,
    PER_TOKEN_COL: tl.constexpr = False,
):
    """A row that pads a graph has request -1, whose masked loads must land on element 0."""
    is_padding = (tl.load(expanded_idx_mapping + token_idx) < 0).to(tl.int32)
    return _vllm_block_argmax(
        logits, block, mask, token_idx, expanded_idx_mapping, temp + is_padding, seeds + is_padding,
        pos, logits_cache, logits_cache_stride_0, logits_cache_stride_1, logits_cache_col,
        logits_cache_source, logits_cache_source_stride, logits_cache_row_mapping, vocab_size,
        IS_DRAFTING, APPLY_TEMPERATURE, USE_FP64, PER_TOKEN_COL,
    )  # fmt: skip


@triton.jit
def _noised_argmax(
    logits,
    keys,
    mask,
    seed,
    pos,
    temp,
    IS_DRAFTING: tl.constexpr,
    USE_FP64: tl.constexpr,
    APPLY_TEMPERATURE: tl.constexpr = True,
):
    """vLLM's noise, with two plain reductions. See `_without_blockify` for the one with indices."""
    tl.static_assert(not USE_FP64, "Ascend has no float64")
    if temp != 0.0:
        if APPLY_TEMPERATURE:
            logits /= temp
        uniform = murmur3_uniform32(seed, pos + IS_DRAFTING * _DRAFT_NOISE_SALT, keys)
        logits = tl.where(mask, logits - tl.log(-_log1p_neg_stable(uniform)), -float("inf"))
    top, lanes = tl.max(logits, 0), tl.arange(0, logits.shape[0])
    # NaN equals no lane, and gives lane 0.
    return top, tl.min(tl.where(logits == top, lanes, logits.shape[0]), 0) % logits.shape[0]


@triton.jit
def _is_last_of_request(expanded_local_pos, logit_idx, num_logits):
    return (tl.load(expanded_local_pos + tl.minimum(logit_idx + 1, num_logits - 1)) == 0) | (
        logit_idx + 1 >= num_logits
    )


@triton.heuristics({"BLOCK_SIZE": lambda _: 4096})
@triton.jit
def _apply_grammar(
    logits,
    logits_stride,
    logits_indices,
    cu_num_logits,
    bitmask,
    bitmask_stride,
    vocab_size,
    MASK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Rewrites the whole block, since a store that skips the allowed tokens overruns the row."""
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    owner = tl.load(logits_indices + index)
    request = owner // MASK_STRIDE
    row = tl.load(cu_num_logits + request) + owner % MASK_STRIDE
    if row < tl.load(cu_num_logits + request + 1):
        at = block * (BLOCK_SIZE // 32) + tl.arange(0, BLOCK_SIZE // 32)
        words = tl.load(bitmask + index * bitmask_stride + at, mask=at < bitmask_stride)
        bits = words[:, None] & (1 << tl.arange(0, 32))[None, :]
        tokens = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        places = logits + row.to(tl.int64) * logits_stride + tokens
        old = tl.load(places, mask=tokens < vocab_size)
        new = tl.where(tl.reshape(bits, [BLOCK_SIZE]) != 0, old, -float("inf"))
        tl.store(places, new, mask=tokens < vocab_size)


@triton.jit
def _compute_slots(
    max_num_tokens,
    idx_mapping,
    query_start_loc,
    pos,
    block_table_ptrs,
    block_table_strides,
    block_sizes,
    slot_mapping_enabled,
    dcp_sharded,
    slot_mappings,
    slot_mappings_stride,
    cp_rank,
    CP_SIZE: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    PAD_ID: tl.constexpr,
    TRITON_BLOCK_SIZE: tl.constexpr,
):
    """One program for each cache group and request, and a last one for the padding after them."""
    tl.static_assert(CP_SIZE == 1, "Volley has no context parallelism")
    group, request = tl.program_id(0), tl.program_id(1)
    table = tl.load(block_table_ptrs + group).to(tl.pointer_type(tl.int32))
    start = tl.load(query_start_loc + request)
    if request + 1 < tl.num_programs(1):
        end, index = tl.load(query_start_loc + request + 1), tl.load(idx_mapping + request)
        is_stored = (index >= 0) & (tl.load(slot_mapping_enabled + group) != 0)
        first = tl.maximum(index, 0) * tl.load(block_table_strides + group)
        size = tl.load(block_sizes + group)
        for done in range(start, end, SLOTS_AT_ONCE):
            rows = done + tl.arange(0, SLOTS_AT_ONCE)
            position = tl.load(pos + rows, mask=rows < end, other=0).to(tl.int32)
            block = tl.load(table + first + tl.where(is_stored, position // size, 0))
            slot = tl.where(is_stored, block.to(tl.int64) * size + position % size, PAD_ID)
            tl.store(slot_mappings + group * slot_mappings_stride + rows, slot, mask=rows < end)
    else:
        for done in range(start, max_num_tokens, TRITON_BLOCK_SIZE):
            spare = done + tl.arange(0, TRITON_BLOCK_SIZE)
            tl.store(
                slot_mappings + group * slot_mappings_stride + spare,
                PAD_ID,
                mask=spare < max_num_tokens,
            )


# What the compiler refuses, or gets wrong.


@triton.jit
def _uniform(seed, offset, includes_zero: tl.constexpr):
    """`tl.rand`, which is Philox 4x32-10, with each 32-bit word in an int64.

    This Triton takes the high half of an unsigned product as if it were signed, so its own version
    is another, unproven generator.
    """
    seed, offset = seed.to(tl.int64), offset.to(tl.int64)
    a, b, c, d = offset & WORD, (offset >> 32) & WORD, offset * 0, offset * 0
    for turn in tl.static_range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ (seed + turn * 0x9E3779B9)) & WORD
        c = ((first >> 32) ^ d ^ ((seed >> 32) + turn * 0xBB67AE85)) & WORD
        b, d = second & WORD, first & WORD
    bits = tl.minimum(a, a ^ WORD).to(tl.int32)
    return tl.maximum(bits, 0 if includes_zero else 1).to(tl.float32) * UNIFORM_STEP


@triton.jit
def _token_at(
    all_token_ids, all_token_ids_stride, input_ids, cur_req_first_pos, req_state_idx, total_len, pos
):
    """A known token, or else a draft. vLLM's version returns early, which does not lower."""
    old = tl.load(
        all_token_ids + req_state_idx * all_token_ids_stride + tl.minimum(pos, total_len - 1)
    )
    new = tl.load(input_ids + cur_req_first_pos + tl.maximum(pos - total_len + 1, 0))
    return tl.where(pos < total_len, old, new)


def _count_nans(logits: Tensor) -> Tensor:
    """vLLM's kernel sums booleans, which this Triton does in one bit."""
    return logits.isnan().sum(1, dtype=torch.int32)


def _fill_logprob_token_ids(
    grid: Grid,
    out_token_ids: Tensor,
    out_valid_mask: Tensor,
    sampled_token_ids: Tensor,
    topk_indices: Tensor,
    expanded_idx_mapping: Tensor,
    num_per_req_token_ids: Tensor,
    per_req_token_ids: Tensor,
    NUM_TOPK: int,
) -> None:
    """Each row's sample, then the tokens that its request named, or else its likeliest."""
    counts = num_per_req_token_ids[expanded_idx_mapping, None]
    named, likeliest = (
        torch.zeros_like(out_token_ids[:, 1:]),
        torch.zeros_like(out_token_ids[:, 1:]),
    )
    width = min(named.shape[1], per_req_token_ids.shape[1])
    named[:, :width] = per_req_token_ids[expanded_idx_mapping, :width]
    if NUM_TOPK:
        likeliest[:, :NUM_TOPK] = topk_indices
    columns = torch.arange(out_valid_mask.shape[1], device=out_valid_mask.device)
    out_valid_mask.copy_(columns <= counts.masked_fill(counts == 0, NUM_TOPK))
    out_token_ids[:, 0] = sampled_token_ids
    out_token_ids[:, 1:] = torch.where(counts > 0, named, likeliest) * out_valid_mask[:, 1:]


# Speed. These are the kernels that vllm-ascend also replaces or resizes for it.


def _count_tokens(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """What the penalties start from. vLLM's kernel lowers to one atomic for each token."""
    rows, num_bytes = expanded_idx_mapping.long(), 4 * prompt_bin_mask.shape[1]
    columns = torch.arange(max_prefill_len, device=rows.device)
    is_known = columns < prefill_len[rows, None]
    in_prompt = columns < prompt_len[rows, None]
    tokens = all_token_ids[rows, :max_prefill_len].long() * is_known

    def count(chosen: Tensor) -> Tensor:
        return output_bin_counts.new_zeros(len(rows), 8 * num_bytes).scatter_add_(1, tokens, chosen)

    output_bin_counts[rows] = count((is_known & ~in_prompt).int())[:, : output_bin_counts.shape[1]]
    weights = torch.tensor([1 << bit for bit in range(8)], dtype=torch.int32).to(rows.device)
    bits = count(in_prompt.int()).clamp_(max=1).view(-1, num_bytes, 8).mul_(weights)
    prompt_bin_mask[rows] = bits.sum(2, dtype=torch.int32).to(torch.uint8).view(torch.int32)


@dataclass(frozen=True)
class Relaunched:
    """vLLM's own kernel, whose arguments `adjust` changes by name. It returns the grid to use."""

    original: Any
    adjust: Callable[[Grid, dict[str, Any]], Grid]

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            names = self.original.arg_names[: len(args)]
            arguments = dict(zip(names, args, strict=True)) | kwargs
            kernel = self.original[self.adjust(grid, arguments)]
            kernel(*[arguments.pop(name) for name in names], **arguments)

        return launch


def _in_blocks_of(size: int, grid: Grid, arguments: dict[str, Any]) -> Grid:
    """A chip has some 40 vector cores, so it wants few large blocks. Each must fit in 192 KiB."""
    arguments["BLOCK_SIZE"] = size
    return grid if len(grid) == 1 else (grid[0], triton.cdiv(arguments["vocab_size"], size))


def _sample(grid: Grid, arguments: dict[str, Any]) -> Grid:
    arguments["local_max_ptr"].fill_(-torch.inf)  # It has room for more, smaller blocks.
    return _in_blocks_of(2048, grid, arguments)


def _resample(grid: Grid, arguments: dict[str, Any]) -> Grid:
    arguments["resampled_local_max_ptr"].fill_(-torch.inf)
    # A masked load asks for the draft after the last row.
    arguments["draft_sampled_ptr"] = F.pad(arguments["draft_sampled_ptr"], (0, 1))
    return _in_blocks_of(2048, grid, arguments)


def _widen_stop_tokens(grid: Grid, arguments: dict[str, Any]) -> Grid:
    """The kernel reads a whole block of each row, and this table alone is narrower than that."""
    table = arguments["stop_token_ids_ptr"]
    table = F.pad(table, (0, arguments["BLOCK_SIZE"] - table.shape[1]))
    arguments.update(stop_token_ids_ptr=table, stop_token_ids_stride=table.stride(0))
    return grid


def _without_blockify(grid: Grid, arguments: dict[str, Any]) -> Grid:
    """vllm-ascend reports that folding a grid onto the cores breaks a maximum with its index."""
    if not triton.__version__.startswith("3.2."):  # Those have no such option.
        arguments["has_auto_blockify_blacklist_op"] = True
    return grid


ZERO_BLOCKS = "vllm.v1.worker.utils._zero_kv_blocks_kernel"
FILL_IDS = f"{SAMPLE}.logprob._fill_logprob_token_ids_kernel"
REPLACEMENTS: dict[str, Any] = {
    ZERO_BLOCKS: Implementation(ZERO_BLOCKS, zero_kv_blocks, in_torch=True),
    f"{RUNNER}.block_table._compute_slot_mappings_kernel": _compute_slots,
    f"{RUNNER}.metrics.logits.get_num_nans": _count_nans,
    f"{RUNNER}.structured_outputs._apply_grammar_bitmask_kernel": _apply_grammar,
    f"{SAMPLE}.gumbel._gumbel_sample_kernel": Relaunched(gumbel._gumbel_sample_kernel, _sample),
    f"{SAMPLE}.gumbel._temperature_kernel": Relaunched(
        gumbel._temperature_kernel, functools.partial(_in_blocks_of, 16384)
    ),
    f"{SAMPLE}.gumbel.gumbel_block_argmax": _block_argmax,
    f"{SAMPLE}.gumbel.gumbel_noised_argmax": _noised_argmax,
    f"{SAMPLE}.gumbel.tl_rand32": _uniform,
    f"{SAMPLE}.logit_bias._bias_kernel": Relaunched(logit_bias._bias_kernel, _widen_stop_tokens),
    FILL_IDS: Implementation(
        FILL_IDS, _fill_logprob_token_ids, in_torch=True, ignores="PADDED_COLS"
    ),
    f"{SAMPLE}.logprob._topk_log_softmax_kernel": Relaunched(
        logprob._topk_log_softmax_kernel, functools.partial(_in_blocks_of, 8192)
    ),
    f"{SAMPLE}.min_p._min_p_kernel": Relaunched(
        min_p._min_p_kernel, functools.partial(_in_blocks_of, 8192)
    ),
    f"{SAMPLE}.penalties.bincount": _count_tokens,
    f"{SAMPLE}.thinking_budget._load_effective_token": _token_at,
    f"{rejection.__name__}._compute_local_logits_stats_kernel": Relaunched(
        rejection._compute_local_logits_stats_kernel, _without_blockify
    ),
    f"{rejection.__name__}._is_bonus_logit": _is_last_of_request,
    f"{rejection.__name__}._resample_kernel": Relaunched(rejection._resample_kernel, _resample),
}


@functools.cache
def install() -> None:
    # At its own size, this one overflows the on-chip buffer.
    override_kernel_heuristics({f"{SAMPLE}.penalties._penalties_kernel": {"BLOCK_SIZE": 2048}})
    register(
        REPLACEMENTS
        | {
            name: implementation
            for name, implementation in IMPLEMENTATIONS.items()
            if implementation.in_torch
        }
    )
