"""The operators, with the real wheel's schemas, as its API reference describes them.

Each enforces the reference's limits for Atlas A2 and A3. An argument that is not emulated raises.
"""

import itertools
import os
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu import device

HALVES = torch.float16, torch.bfloat16
NAMES = []
_schemas = Path(os.environ["STAND_IN_SCHEMAS"]).read_text()
_library = torch.library.Library("npu", "DEF")


def operator(function):
    name = function.__name__

    def run(*args, **kwargs):
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        assert not any(tensor.is_cpu for tensor in tensors), f"{name} was given a CPU tensor"
        results = function(*device.on_cpu(args), **device.on_cpu(kwargs))
        key = name, tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        device.record("call", key, lambda: device.describe((args, kwargs, results)))
        return tree_map_only(torch.Tensor, lambda it: it.to("npu", non_blocking=True), results)

    _library.define(re.search(rf"func: ({name}\(.*)", _schemas)[1])
    _library.impl(name, run, "PrivateUse1")
    NAMES.append(name)


def contiguous(*tensors):
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def one_dtype(*tensors):
    return len({tensor.dtype for tensor in tensors if tensor is not None}) == 1


@operator
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    query_rope=None,
    key_rope=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    assert (input_layout, key.ndim) == ("TND", 3), "only TND over a BnBsH cache is emulated"
    assert contiguous(query, key, value, atten_mask, block_table, query_rope, key_rope)
    assert query.dtype in HALVES
    assert one_dtype(query, key, value, query_rope, key_rope)
    (rows, heads, size), kv_heads = query.shape, num_key_value_heads or num_heads
    assert heads == num_heads <= 256
    assert heads % kv_heads == 0
    assert key.shape == value.shape == (len(key), block_size, kv_heads * size)
    assert block_size in (128, 256, 384, 512)
    assert kv_heads * size <= 65535
    if query_rope is None:
        assert key_rope is None
        assert size in (128, 192)
        assert heads // kv_heads <= 64
    else:
        assert (size, kv_heads) == (512, 1), "only the absorbed form of MLA is emulated"
        assert heads in (1, 2, 4, 8, 16, 32, 64, 128)
        assert (query_rope.shape, key_rope.shape) == ((rows, heads, 64), (*key.shape[:2], 64))
    assert (block_table.dtype, block_table.ndim) == (torch.int32, 2)
    assert len(actual_seq_lengths) == len(actual_seq_lengths_kv) == len(block_table) <= 4096
    assert actual_seq_lengths[-1] == rows
    counts = [-(-length // block_size) for length in actual_seq_lengths_kv]
    assert max(counts) <= block_table.shape[1]
    assert sum(counts) <= len(key)
    assert max(actual_seq_lengths_kv) <= 262144
    assert sparse_mode in (0, 3), "only these modes are emulated"
    if sparse_mode == 3:
        assert atten_mask.dtype in (torch.bool, torch.int8, torch.uint8)
        assert atten_mask.shape[-2:] == (2048, 2048)

    out = torch.empty_like(query)
    spans = itertools.pairwise([0, *actual_seq_lengths])
    for (begin, end), length, count, table in zip(
        spans, actual_seq_lengths_kv, counts, block_table, strict=True
    ):
        assert 0 <= end - begin <= length
        assert (table[:count] >= 0).all()

        def seen(cache, blocks=table[:count], length=length):
            flat = cache[blocks].flatten(0, 1)[:length].float().unflatten(1, (kv_heads, -1))
            return flat.repeat_interleave(heads // kv_heads, dim=1)

        scores = torch.einsum("qhd,khd->hqk", query[begin:end].float(), seen(key))
        if query_rope is not None:
            scores += torch.einsum("qhd,khd->hqk", query_rope[begin:end].float(), seen(key_rope))
        if sparse_mode == 3:  # The triangle meets the bottom right corner. A 1 hides a key.
            assert length <= 2048, "longer contexts are not emulated"
            hidden = atten_mask[length - (end - begin) : length, :length]
            scores.masked_fill_(hidden.bool(), -torch.inf)
        out[begin:end] = torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1), seen(value))
    return out, torch.zeros(1)


@operator
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    assert cache_mode in (None, "Norm"), "PA_NZ is for caches in the NZ format"
    assert contiguous(key, value, key_cache, value_cache, slot_mapping)
    assert one_dtype(key, value, key_cache, value_cache)
    assert slot_mapping.dtype in (torch.int32, torch.int64)
    assert (key.ndim, key.shape[:2], slot_mapping.shape) == (3, value.shape[:2], key.shape[:1])
    repeated = slot_mapping[(slot_mapping[:, None] == slot_mapping).sum(1) > 1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert (cache.ndim, cache.shape[2:]) == (4, new.shape[1:])
        slots = cache.flatten(0, 1)
        assert 0 <= slot_mapping.min() <= slot_mapping.max() < len(slots)
        slots[slot_mapping] = new
        slots[repeated] = 77  # "Correctness is not guaranteed".


def _rms_norm(x, gamma, epsilon):
    assert 2 <= x.ndim <= 8
    assert gamma.shape == x.shape[-1:]
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * gamma).to(x.dtype), scale


@operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert gamma.dtype in (self.dtype, torch.float32)
    return _rms_norm(self, gamma, epsilon)


@operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert one_dtype(x1, x2, gamma)
    assert x1.shape == x2.shape
    assert x1.numel()
    return *_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@operator
def npu_swiglu(self, dim=-1):
    assert contiguous(self)
    assert self.numel()
    assert self.shape[dim] % 2 == 0
    first, second = self.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


@operator
def npu_mrope(positions, query, key, cos_sin_cache, head_size, *, rotary_mode="half"):
    length, rotary_dim = cos_sin_cache.shape
    multiple = 32 if query.dtype in HALVES else 16
    assert one_dtype(query, key, cos_sin_cache)
    assert (positions.ndim, query.ndim, key.ndim) == (1, 2, 2)
    assert head_size % multiple == rotary_dim % multiple == 0
    assert rotary_dim <= head_size
    assert 0 <= positions.min() <= positions.max() < length
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    firsts, seconds = {
        "half": (slice(rotary_dim // 2), slice(rotary_dim // 2, rotary_dim)),
        "interleaved": (slice(0, rotary_dim, 2), slice(1, rotary_dim, 2)),
    }[rotary_mode]

    def rotated(x):
        heads = x.unflatten(1, (-1, head_size)).clone()
        x1, x2 = heads[..., firsts].float(), heads[..., seconds].float()
        heads[..., firsts], heads[..., seconds] = x1 * cos - x2 * sin, x2 * cos + x1 * sin
        return heads.flatten(1)

    return rotated(query), rotated(key)


@operator
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=(),
):
    assert (x.ndim, expert_idx.ndim, len(expert_idx)) == (2, 2, len(x))
    assert expert_idx.dtype == torch.int32
    assert 0 <= expert_idx.min() <= expert_idx.max() < expert_num <= 10240
    assert list(active_expert_range) in ([], [0, expert_num]), "only the whole range is emulated"
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    counts = {0: counts.cumsum(0), 1: counts}[expert_tokens_num_type]
    return (
        x[order // expert_idx.shape[1]],
        order.argsort().int(),
        counts if expert_tokens_num_flag else torch.full_like(counts, -1),
        torch.full([len(order)], torch.nan),
    )


@operator
def npu_grouped_matmul(x, weight, *, group_list, split_item=0, group_type=None, group_list_type=0):
    (rows,), (matrices,) = x, weight
    assert (split_item in (2, 3), group_type) == (True, 0), "only one tensor of each is emulated"
    assert (rows.ndim, matrices.ndim, group_list.dtype) == (2, 3, torch.int64)
    assert contiguous(rows)
    assert contiguous(matrices) or contiguous(matrices.mT)
    assert one_dtype(rows, matrices)
    assert len(matrices) == len(group_list) <= 1024
    assert max(matrices.shape[1:]) < 65536
    counts = {0: group_list.diff(prepend=torch.tensor([0])), 1: group_list}[group_list_type]
    groups = zip(rows.float().split(counts.tolist()), matrices.float(), strict=True)
    return [torch.cat([group @ matrix for group, matrix in groups]).to(rows.dtype)]


@operator
def npu_moe_finalize_routing(rows, skip1, skip2, bias, scales, places, experts, drop_pad_mode=0):
    assert all(it is None for it in (skip1, skip2, bias, experts)), "these are not emulated"
    assert one_dtype(rows, scales)
    assert (places.dtype, places.shape, len(rows)) == (torch.int32, (scales.numel(),), len(places))
    assert 0 <= places.min() <= places.max() < len(rows)
    places = {0: places.view(scales.shape[::-1]).T, 2: places.view(scales.shape)}[drop_pad_mode]
    return (rows[places].float() * scales[..., None]).sum(1).to(rows.dtype)
