"""The operators, with the real wheel's schemas and the rules of Atlas A2 and A3 (see `rules.py`).

An argument that is not emulated raises.
"""

import itertools
import os
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu import device, npu
from torch_npu.rules import CANN, DOCS, OP_PLUGIN, VLLM_ASCEND, emulated, rules_of

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32
LAYOUTS = [
    "BSH",
    "BSND",
    "BNSD",
    "TND",
    "NTD",
    "NSD",
    "BNSD_BSND",
    "BSH_BNSD",
    "BSND_BNSD",
    "NTD_TND",
    "TND_NTD",
]
LAYOUTS += ["BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"]
# A schema takes a dtype as its number in torch's ScalarType.
SCALAR_TYPES = {5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
UNLIMITED = 2**31 - 1
ATTENTION = "FusedInferAttentionScoreKernelNpuOpApi.cpp"
NAMES = []
_schemas = Path(os.environ["SIMULATED_NPU_SCHEMAS"]).read_text()
_library = torch.library.Library("npu", "DEF")


def operator(function):
    name = function.__name__

    def run(*args, **kwargs):
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        assert not any(tensor.is_cpu for tensor in tensors), f"{name} was given a CPU tensor"
        results = function(*device.on_cpu(args), **device.on_cpu(kwargs))
        key = name, tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        key += (tuple(it for it in kwargs.values() if isinstance(it, int | str)),)
        device.record("call", key, lambda: device.describe((args, kwargs, results)))
        return tree_map_only(torch.Tensor, lambda it: it.to("npu", non_blocking=True), results)

    _library.define(re.search(rf"func: ({name}\(.*)", _schemas)[1])
    _library.impl(name, run, "PrivateUse1")
    NAMES.append(name)


def call(name, **arguments):
    return getattr(torch.ops.npu, name)(**arguments)


def contiguous(*tensors):
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def one_dtype(*tensors):
    return len({tensor.dtype for tensor in tensors if tensor is not None}) == 1


def _check_plain_heads(query, key, value, kv_heads, sparse_mode, atten_mask):
    require = rules_of(CANN, "fused_infer_attention_score_tiling.cpp, CheckFAIAvailability")
    size = query.shape[2]
    require(key.shape[2] == value.shape[2] == kv_heads * size, "one head size for Q, K and V")
    require(size <= 256, "heads of at most 256")
    require(key.shape[1] <= 512, "blocks of at most 512")
    require(sparse_mode != 0 or atten_mask is None, "no mask in mode 0")
    require = rules_of(DOCS, "npu_fused_infer_attention_score")
    require(query.shape[1] <= min(256, 64 * kv_heads), "at most 256 heads, and 64 for a KV head")


def _check_latent_heads(query, key, value, kv_heads, query_rope, key_rope):
    require = rules_of(CANN, "fused_infer_attention_score_tiling_check_feature.cpp")
    emulated(query.shape[2] == key.shape[2] == value.shape[2] == 512, "the absorbed form of MLA")
    require(kv_heads == 1, "one latent KV head")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "a power of two of latent heads")
    shapes = (*query.shape[:2], 64), (*key.shape[:2], 64)
    require((query_rope.shape, key_rope.shape) == shapes, "rotary parts of 64")
    require(key.shape[1] <= 1024, "blocks of at most 1024")


def _in_pages(query, caches, query_rope, lengths, table, block_size, kv_heads, *masking):
    """Checks a paged cache. Returns each request's keys, values and any rotary keys."""
    key, value, key_rope = caches
    rules_of(OP_PLUGIN, ATTENTION)(value.ndim in (3, 4, 5), "cache rank")
    emulated(key.ndim == value.ndim == 3, "a cache of [blocks, block, heads * size]")
    require = rules_of(CANN, "fused_infer_attention_score_tiling.cpp")
    require(key.shape[1] == block_size and block_size % 16 == 0, "the stated block, of 16s")
    if query_rope is None:
        _check_plain_heads(query, key, value, kv_heads, *masking)
    else:
        _check_latent_heads(query, key, value, kv_heads, query_rope, key_rope)
    require = rules_of(VLLM_ASCEND, "worker/v2/attn_utils.py")
    require(contiguous(*(it[0] for it in caches if it is not None)), "contiguous blocks")
    require = rules_of(DOCS, "npu_fused_infer_attention_score")
    require((table.dtype, table.ndim) == (torch.int32, 2), "an int32 block table")
    require(len(table) == len(lengths) and contiguous(table), "a contiguous row for each request")
    require(max(lengths) <= table.shape[1] * block_size, "lengths within the block table")
    for length, row in zip(lengths, table, strict=True):
        blocks = row[: -(-length // block_size)]
        assert (blocks >= 0).all()
        yield [
            it[blocks].flatten(0, 1)[:length].unflatten(1, (kv_heads, -1))
            for it in caches
            if it is not None
        ]


def _in_rows(query, caches, query_rope, ends, kv_heads):
    """The same with no pages, where the lengths are cumulative."""
    require = rules_of(VLLM_ASCEND, "attention/attention_v1.py and attention/mla_v1.py")
    caches = [it for it in caches if it is not None]
    require({it.shape[:2] for it in caches} == {(ends[-1], kv_heads)}, "[rows, heads, size]")
    require(contiguous(*caches), "contiguous keys and values")
    sizes = [it.shape[2] for it in (query, *caches)]
    if query_rope is None:
        require(len(set(sizes)) == 1 and sizes[0] <= 256, "one head size, of at most 256")
    else:
        require([*sizes, query_rope.shape[2]] == [128, 128, 128, 64, 64], "heads of 128 and 64")
        require(query.dtype == torch.bfloat16, "bfloat16 for expanded keys")
    return [[it[begin:end] for it in caches] for begin, end in itertools.pairwise([0, *ends])]


def _attend(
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
    pre_tokens=UNLIMITED,
    next_tokens=UNLIMITED,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    sinks=None,
):
    require = rules_of(OP_PLUGIN, ATTENTION)
    require(input_layout in LAYOUTS, "layout")
    emulated(input_layout == "TND", "TND")
    require(query.ndim == 3, "query rank")
    emulated(sparse_mode in (0, 3, 4), "modes 0, 3 and 4")

    require = rules_of(CANN, "fused_infer_attention_score_tiling.cpp")
    kv_heads, caches = num_key_value_heads or num_heads, (key, value, key_rope)
    require(query.dtype in HALVES, "float16 or bfloat16")
    require(one_dtype(query, query_rope, *caches), "one dtype")
    require(query.shape[1] == num_heads and num_heads % kv_heads == 0, "the stated heads")
    require(actual_seq_lengths[-1] == len(query), "query ends that cover every row")
    require(sparse_mode == 0 or atten_mask is not None, "a mask in modes 3 and 4")
    require(sparse_mode == 0 or atten_mask.shape == (2048, 2048), "a mask of 2048 by 2048")
    require(sparse_mode != 4 or pre_tokens >= -next_tokens, "a band that is not empty")

    require = rules_of(DOCS, "npu_fused_infer_attention_score")
    require(contiguous(query, query_rope, atten_mask), "contiguous tensors")
    count = len(actual_seq_lengths)
    require(len(actual_seq_lengths_kv) == count <= 4096, "one count of requests, up to 4096")
    if sparse_mode:
        require(atten_mask.dtype in (torch.bool, torch.int8, torch.uint8), "a mask of bytes")
        corner = atten_mask[:64, :64].bool()
        require(
            corner.equal(torch.ones_like(corner).triu(1)), "a mask that is 1 above its diagonal"
        )
    shared = query, caches, query_rope, actual_seq_lengths_kv
    if block_table is None:
        requests = _in_rows(*shared, kv_heads)
    else:
        requests = _in_pages(*shared, block_table, block_size, kv_heads, sparse_mode, atten_mask)

    # As in CANN's kernel, a row sees from `before` keys before its own to `after` after.
    limits = {0: (UNLIMITED, UNLIMITED), 3: (UNLIMITED, 0), 4: (pre_tokens, next_tokens)}
    (before, after), out = limits[sparse_mode], torch.empty_like(query)
    queries = query if query_rope is None else torch.cat([query, query_rope], 2)
    spans = itertools.pairwise([0, *actual_seq_lengths])
    for (begin, end), (keys, values, *rotary) in zip(spans, requests, strict=True):
        assert begin <= end
        length, grouped = len(keys), queries[begin:end].float().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, torch.cat([keys, *rotary], 2).float())
        back = torch.arange(length - (end - begin), length)[:, None] - torch.arange(length)
        weights = (scores * scale).masked_fill((back > before) | (-back > after), -torch.inf)
        # vllm-ascend pads a graph with requests that have fewer keys than rows, or none.
        sink = torch.full([num_heads], -1e30) if sinks is None else sinks.float()
        column = sink.view(kv_heads, -1, 1, 1).expand(*weights.shape[:3], 1)
        weights = torch.cat([weights, column], -1).softmax(-1)[..., :length]
        out[begin:end] = torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)
    return out, torch.zeros(0)


@operator
def npu_fused_infer_attention_score(query, key, value, **settings):
    return _attend(query, key, value, **settings)


@operator
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    learnable_sink,
    actual_seq_qlen,
    actual_seq_kvlen,
    num_query_heads=1,
    softmax_scale=1.0,
    **settings,
):
    require = rules_of(DOCS, "npu_fused_infer_attention_score_v2, learnable_sink")
    require(learnable_sink.dtype == torch.bfloat16, "sinks in bfloat16")
    require(learnable_sink.shape == (num_query_heads,), "a sink for each head")
    require(query.shape[2] <= 128, "heads of at most 128")
    require = rules_of(VLLM_ASCEND, "attention/attention_v1.py")
    require(settings.get("sparse_mode") in (3, 4), "mode 3 or 4 with sinks")
    settings |= {"actual_seq_lengths": actual_seq_qlen, "actual_seq_lengths_kv": actual_seq_kvlen}
    settings |= {"num_heads": num_query_heads, "scale": softmax_scale}
    return _attend(query, key, value, sinks=learnable_sink, **settings)


def _delta_rule(require, query, key, value, state, beta, g, lengths, scale):
    """Checks what both forms take. Returns a function that moves a state on by one row."""
    tensors = query, key, value, beta
    require(one_dtype(*tensors) and query.dtype == torch.bfloat16, "bfloat16, on A2 and A3")
    require((g.dtype, lengths.dtype) == (torch.float32, torch.int32), "float32 g, int32 lengths")
    require(query.shape == key.shape and value.shape[1] % key.shape[1] == 0, "heads that divide")
    require(beta.shape == g.shape == value.shape[:2], "a beta and a g for each head")
    require(state.shape[1:] == (*value.shape[1:], key.shape[2]), "states of [heads, value, key]")
    require(lengths.min() >= 1 and lengths.sum() == len(query), "lengths that cover the rows")
    require = rules_of(VLLM_ASCEND, "attention/gdn.py")
    require(contiguous(*tensors, state, g, lengths), "contiguous tensors")
    require(not (key.float().norm(dim=2) > 1.02).any(), "keys that are normalised already")
    group = value.shape[1] // key.shape[1]
    queries, keys = (it.float().repeat_interleave(group, 1) for it in (query, key))

    def advance(state, row):
        state = state * g[row, :, None, None].exp()
        error = value[row] - torch.einsum("hvk,hk->hv", state, keys[row])
        state = state + torch.einsum("hv,hk->hvk", beta[row, :, None] * error, keys[row])
        return state, scale * torch.einsum("hvk,hk->hv", state, queries[row])

    return advance


@operator
def npu_chunk_gated_delta_rule(
    query, key, value, *, beta, initial_state, actual_seq_lengths, g, scale=1.0
):
    require, lengths = rules_of(DOCS, "npu_chunk_gated_delta_rule"), actual_seq_lengths
    advance = _delta_rule(require, query, key, value, initial_state, beta, g, lengths, scale)
    require(value.shape[1] <= 64 and max(initial_state.shape[2:]) <= 128, "64 heads of up to 128")
    require(initial_state.dtype == torch.bfloat16, "states in bfloat16")
    require(len(initial_state) == len(lengths), "a state for each request")
    out, states = torch.empty_like(value), initial_state.float()
    for row, request in enumerate(torch.repeat_interleave(lengths).tolist()):
        states[request], out[row] = advance(states[request], row)
    return out, states.bfloat16()


@operator
def npu_recurrent_gated_delta_rule(
    query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g
):
    require, lengths = rules_of(DOCS, "npu_recurrent_gated_delta_rule"), actual_seq_lengths
    advance = _delta_rule(require, query, key, value, state, beta, g, lengths, scale)
    # A later kernel takes float32 too, and it is not known which release of CANN first has that.
    is_later = os.environ.get("SIMULATED_NPU_FLOAT32_STATES")
    require(state.dtype == torch.bfloat16 or is_later, "states in bfloat16")
    require(lengths.max() <= 8, "at most 8 rows a request")
    require(ssm_state_indices.dtype == torch.int32, "int32 indices")
    require(len(ssm_state_indices) == len(query) <= len(state), "a state for each row")
    out = torch.empty_like(value)
    for rows in torch.arange(len(query)).split(lengths.tolist()):
        current = state[ssm_state_indices[rows[0]]].float()
        for row in rows:
            current, out[row] = advance(current, row)
            state[ssm_state_indices[row]] = current
    return out


@operator
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    require = rules_of(VLLM_ASCEND, "device/device_op.py and worker/v2/block_table.py")
    require(cache_mode == "Norm", 'the mode "Norm", for a cache that is not in the NZ format')
    require(slot_mapping.dtype == torch.int32, "int32 slots")
    require(contiguous(key_cache[0], value_cache[0]), "contiguous blocks, which may lie apart")
    require = rules_of(DOCS, "npu_scatter_pa_kv_cache")
    require(contiguous(key, value, slot_mapping), "contiguous tensors")
    require(one_dtype(key, value, key_cache, value_cache), "one dtype")
    require(key.ndim == 3 and key.shape[:2] == value.shape[:2], "[rows, heads, size]")
    require(slot_mapping.shape == key.shape[:1], "a slot for each row")
    is_kept = slot_mapping != -1  # vllm-ascend marks padding so.
    slots, uses = slot_mapping[is_kept].unique(return_counts=True)
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(cache.shape[2:] == new.shape[1:], "a cache of [blocks, block, heads, size]")
        count, size = cache.shape[:2]
        require(((slots >= 0) & (slots < count * size)).all(), "slots within the cache")
        # The docs promise nothing of a slot that is written twice.
        for places, values in (slot_mapping[is_kept], new[is_kept]), (slots[uses > 1], 77):
            cache[places // size, places % size] = values


def _rms_norm(x, gamma, epsilon):
    require = rules_of(DOCS, "npu_rms_norm")
    require(x.dtype in FLOATS and 2 <= x.ndim <= 8, "floats, of rank 2 to 8")
    emulated(gamma.shape == x.shape[-1:], "a norm over the last dimension")
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * gamma).to(x.dtype), scale


@operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    require = rules_of(DOCS, "npu_rms_norm")
    require(gamma.dtype in (self.dtype, torch.float32), "a gain of the same dtype, or float32")
    return _rms_norm(self, gamma, epsilon)


@operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require = rules_of(DOCS, "npu_add_rms_norm")
    require(one_dtype(x1, x2, gamma), "one dtype")
    require(x1.shape == x2.shape and x1.numel(), "one shape, which is not empty")
    return *_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@operator
def npu_swiglu(self, dim=-1):
    require = rules_of(DOCS, "npu_swiglu")
    require(self.dtype in FLOATS and contiguous(self), "contiguous floats")
    require(self.numel() and self.shape[dim] % 2 == 0, "two halves that are not empty")
    first, second = self.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


@operator
def npu_clipped_swiglu(x):
    require = rules_of(DOCS, "npu_clipped_swiglu")
    require(x.dtype in FLOATS and contiguous(x), "contiguous floats")
    require(x.ndim > 1 and x.shape[-1] % 2 == 0, "rows of pairs")
    first, second = x.float().unflatten(-1, (-1, 2)).clamp(max=7).unbind(-1)
    return (first * (1.702 * first).sigmoid() * (second.clamp(min=-7) + 1)).to(x.dtype)


@operator
def npu_mrope(positions, query, key, cos_sin_cache, head_size, *, rotary_mode="half"):
    require = rules_of(OP_PLUGIN, "RopeWithSinCosCacheKernelNpuOpApi.cpp")
    require(rotary_mode in ("half", "interleave"), "rotary mode")
    require = rules_of(CANN, "rope_with_sin_cos_cache_def.cpp")
    require(positions.dtype == torch.int64, "int64 positions")
    require(query.dtype in FLOATS and one_dtype(query, key, cos_sin_cache), "one float dtype")
    require = rules_of(CANN, "rope_with_sin_cos_cache/README.md")
    (length, rotary_dim), multiple = cos_sin_cache.shape, 32 if query.dtype in HALVES else 16
    require(query.ndim == key.ndim == 2, "a row for each position")
    require(head_size % multiple == rotary_dim % multiple == 0, f"sizes in steps of {multiple}")
    require(rotary_dim <= head_size <= 128, "heads of at most 128")
    require(0 <= positions.min() <= positions.max() < length, "positions within the table")
    require = rules_of(VLLM_ASCEND, "ops/rotary_embedding.py")
    require(contiguous(positions, query, key, cos_sin_cache), "contiguous tensors")
    emulated(positions.ndim == 1, "one position for a token")
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    firsts, seconds = {
        "half": (slice(rotary_dim // 2), slice(rotary_dim // 2, rotary_dim)),
        "interleave": (slice(0, rotary_dim, 2), slice(1, rotary_dim, 2)),
    }[rotary_mode]

    def rotated(x):
        heads = x.unflatten(1, (-1, head_size)).clone()
        x1, x2 = heads[..., firsts].float(), heads[..., seconds].float()
        heads[..., firsts], heads[..., seconds] = x1 * cos - x2 * sin, x2 * cos + x1 * sin
        return heads.flatten(1)

    return rotated(query), rotated(key)


@operator
def npu_interleave_rope(x, cos, sin):
    return _rotate_pairs(x, cos, sin)


def _rotate_pairs(x, cos, sin):
    """The first parts of the pairs come out before the second ones."""
    require = rules_of(VLLM_ASCEND, "attention/mla_v1.py and ops/rotary_embedding.py")
    require(x.dtype in HALVES and one_dtype(x, cos, sin), "one dtype of 16 bits")
    require(x.shape[2:] == (1, 64), "[rows, heads, 1, 64]")
    require(cos.shape == sin.shape == (len(x), 1, 1, 64), "a cosine and a sine for each lane")
    first, second = x[..., ::2].float(), x[..., 1::2].float()
    return (torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin).to(
        x.dtype
    )


@operator
def npu_kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm"
):
    emulated(cache_mode == "PA", "a paged cache")
    require = rules_of(VLLM_ASCEND, "attention/mla_v1.py, exec_kv_decode")
    require(kv.shape[1:] == (1, 1, 576) and index.shape == kv.shape[:1], "a slot for each row")
    require(index.dtype == torch.int64, "int64 slots")
    require(one_dtype(kv, gamma, k_cache, ckv_cache), "one dtype")
    require(contiguous(kv, cos, sin, k_cache, ckv_cache), "contiguous tensors")
    require((k_cache.shape[2:], ckv_cache.shape[2:]) == ((1, 64), (1, 512)), "rotary keys first")
    latent, rotary = (
        _rms_norm(kv[..., :512], gamma, epsilon)[0],
        _rotate_pairs(kv[..., 512:], cos, sin),
    )
    for new, cache in (rotary, k_cache), (latent, ckv_cache):
        cache.flatten(0, 1)[index] = new[:, 0]
    # The first two stand for the caches, which it returns.
    return *(it[:0] for it in (k_cache, ckv_cache)), rotary, latent


@operator
def npu_moe_gating_top_k(
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    renorm=0,
    norm_type=0,
    routed_scaling_factor=1.0,
):
    require, size = rules_of(DOCS, "npu_moe_gating_top_k"), x.shape[1] // group_count
    require(x.ndim == 2 and x.dtype in FLOATS and one_dtype(x, bias), "rows in the bias's dtype")
    require(size > 2 and size * group_count == x.shape[1], "equal groups of more than two")
    require(-(-size // 32) * 32 * group_count <= 2048, "2048 experts, in groups padded to 32")
    require(k_group <= group_count and k <= k_group * size, "enough experts to choose from")
    require = rules_of(VLLM_ASCEND, "ops/fused_moe/router/router_factory.py")
    require(renorm or not norm_type, "a sigmoid's scores renormalised")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    groups = (scores + (0 if bias is None else bias)).unflatten(1, (group_count, size))
    ranks = groups.topk(1 + group_select_mode).values.sum(2).argsort(descending=True).argsort()
    experts = groups.masked_fill(ranks[..., None] >= k_group, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, experts)
    weights /= weights.sum(1, keepdim=True) if renorm else 1
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


@operator
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=(),
):
    require = rules_of(OP_PLUGIN, "MoeInitRoutingV2KernelNpuOpApi.cpp")
    require(x.ndim == expert_idx.ndim == 2, "routing rank")
    require(len(active_expert_range) == 2, "expert range")
    require = rules_of(CANN, "moe_init_routing_v3_tiling.cpp and its _def.cpp")
    first, end = active_expert_range
    require(len(x) == len(expert_idx) and expert_idx.dtype == torch.int32, "int32 experts a row")
    require(active_num in (-1, expert_idx.numel()), "no dropped rows")
    require(0 <= first < end <= min(expert_num, 10240), "a range within the experts")
    require = rules_of(DOCS, "npu_moe_init_routing_v2")
    require(0 <= expert_idx.min() <= expert_idx.max() < expert_num, "experts that exist")
    emulated(expert_tokens_num_flag and expert_tokens_num_type == 1, "a count for each expert")

    experts = expert_idx.flatten()
    order = experts.argsort(stable=True)
    order = order[(first <= experts[order]) & (experts[order] < end)]
    # An expert outside the range gets no row, and its place is -1. The spare rows are not written.
    rows, places = x.new_full((len(experts), x.shape[1]), torch.nan), torch.full_like(experts, -1)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    places[order] = torch.arange(len(order), dtype=torch.int32)
    counts = experts.bincount(minlength=expert_num)[first:end]
    return rows, places, counts, torch.full([len(rows)], torch.nan)


@operator
def npu_grouped_matmul(
    x,
    weight,
    *,
    group_list,
    split_item=0,
    group_type=None,
    group_list_type=0,
    bias=None,
    **quantized,
):
    require = rules_of(OP_PLUGIN, "GroupedMatmulKernelNpuOpApi.cpp")
    require(split_item in (0, 1, 2, 3), "split item")
    require(group_type in (-1, 0, 2), "group type")
    emulated(split_item > 1 and group_type == 0 and len(x) == len(weight) == 1, "groups of rows")
    require = rules_of(DOCS, "npu_grouped_matmul")
    (rows,), (matrices,) = x, weight
    require((rows.ndim, matrices.ndim) == (2, 3), "stacked matrices")
    require(quantized or (rows.dtype in FLOATS and one_dtype(rows, matrices)), "one float dtype")
    require(group_list.dtype == torch.int64, "an int64 group list")
    require(contiguous(rows) and (contiguous(matrices) or contiguous(matrices.mT)), "no gaps")
    require(len(matrices) == len(group_list) <= 1024, "a matrix for each of up to 1024 groups")
    require(max(matrices.shape[1:]) < 65536, "matrices narrower than 65536")
    counts = {0: group_list.diff(prepend=torch.tensor([0])), 1: group_list}[group_list_type]
    # The docs want the groups to cover every row. Under expert parallelism the vendor's do not.
    require = rules_of(VLLM_ASCEND, "ops/fused_moe/token_dispatcher.py")
    require((used := int(counts.sum())) <= len(rows), "groups within the rows")
    groups = rows[:used].split(counts.tolist())
    if quantized:
        products = _quantized_groups(groups, matrices, group_list_type, bias=bias, **quantized)
    else:
        pairs = zip(groups, matrices, strict=True)
        products = torch.cat([group.float() @ it.float() for group, it in pairs])
        if bias:
            wanted = torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype
            require(
                (bias[0].dtype, bias[0].shape) == (wanted, matrices.shape[::2]), "fitting biases"
            )
            products += bias[0].repeat_interleave(counts, 0)
        products = products.to(rows.dtype)
    return [
        torch.cat([products, products.new_full((len(rows) - used, products.shape[1]), torch.nan)])
    ]


def _from_bits(scales):
    return scales.int().view(torch.float32) if scales.dtype == torch.int64 else scales.float()


def _quantized_groups(
    groups, matrices, list_type, *, scale, per_token_scale, output_dtype, bias=None
):
    (scales,), (row_scales,), dtype = scale, per_token_scale, SCALAR_TYPES[output_dtype]
    require = rules_of(DOCS, "npu_grouped_matmul")
    require(groups[0].dtype == torch.int8 and row_scales.dtype == torch.float32, "int8 rows")
    low = 0
    if matrices.dtype == torch.int32:
        require = rules_of(VLLM_ASCEND, "quantization/methods/w4a8/w4a8.py")
        pairs, low = matrices.view(torch.int8), 8
        matrices = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(-2)
        count, _, outputs = matrices.shape
        require(list_type == 1, "a count for each group")
        require((scales.dtype, scales.shape) == (torch.int64, (count, 1, outputs)), "int64 scales")
        require(
            bias and (bias[0].dtype, bias[0].shape) == (torch.float32, (count, outputs)), "a bias"
        )
    else:
        wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        require(matrices.dtype == torch.int8 and scales.dtype == wanted, "scales for the output")
        require(scales.shape == matrices.shape[::2], "a scale for each output")
        emulated(bias is None, "no bias for 8-bit groups")
    # With 4-bit weights the rows count as 8 lower, and the bias is to make that up.
    products = [
        ((group.double() - low) @ matrix.double()) * _from_bits(own) + (bias[0][i] if bias else 0)
        for i, (group, matrix, own) in enumerate(zip(groups, matrices, scales, strict=True))
    ]
    return (torch.cat(products) * row_scales[: sum(map(len, groups)), None]).to(dtype)


@operator
def npu_format_cast(self, acl_format):
    """The blocked layout is the device's own affair, so the values stay where they are."""
    require = rules_of(VLLM_ASCEND, "worker/worker.py and quantization/methods/w8a8")
    require(npu.config.allow_internal_format, "internal formats turned on")
    require(contiguous(self) and self.dtype == torch.int8, "contiguous int8")
    emulated(acl_format == 29, "FRACTAL_NZ")
    return self.clone()


@operator
def npu_dynamic_quant(input):
    require = rules_of(DOCS, "npu_dynamic_quant")
    require(input.dtype in HALVES and input.ndim > 1, "rows in float16 or bfloat16")
    scales = input.float().abs().amax(-1) / 127
    return (input / scales[..., None]).nan_to_num().round().to(torch.int8), scales


@operator
def npu_quantize(self, scales, zero_points, dtype, axis=1, div_mode=True):
    emulated(not div_mode and axis == -1, "multiplying along the last axis")
    require = rules_of(VLLM_ASCEND, "quantization/methods/w8a8/w8a8_static.py")
    require(SCALAR_TYPES[dtype] == torch.qint8, "qint8")
    require(one_dtype(self, scales, zero_points), "one dtype")
    require(scales.shape == zero_points.shape == self.shape[-1:], "a scale for each input")
    return (self.float() * scales + zero_points).round().clamp(-128, 127).to(torch.int8)


@operator
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    require, dtype = rules_of(DOCS, "npu_quant_matmul"), SCALAR_TYPES[output_dtype]
    require(x1.dtype == x2.dtype == torch.int8 and x1.numel(), "int8, and not empty")
    require(max(x1.shape[-1], x2.shape[-1]) <= 65535, "last sides of at most 65535")
    require(scale.shape == x2.shape[1:], "a scale for each output")
    is_static_half = dtype == torch.float16 and pertoken_scale is None
    kinds = {torch.float32, torch.int64 if is_static_half else torch.float32}
    require(scale.dtype in kinds, "scales that suit the output")
    emulated(bias is None or bias.dtype == torch.int32, "an int32 bias")
    sums = x1.double() @ x2.double() + (0 if bias is None else bias)
    if pertoken_scale is not None:
        require(
            (pertoken_scale.dtype, len(pertoken_scale)) == (torch.float32, len(x1)), "row scales"
        )
        sums *= pertoken_scale[:, None]
    return (sums * _from_bits(scale)).to(dtype)


@operator
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    require = rules_of(CANN, "moe_token_unpermute_def.cpp and moe_token_unpermute.h")
    require(permuted_tokens.dtype in FLOATS and probs.dtype in FLOATS, "floats")
    require(sorted_indices.dtype == torch.int32, "int32 places")
    require(sorted_indices.shape == (probs.numel(),), "a place for each weight")
    # The kernel skips a weight of 0, and reads any other row whose place is below the count.
    places, is_read = sorted_indices.view(probs.shape), probs != 0
    require((places[is_read] >= 0).all(), "no negative place")
    is_read &= places < len(permuted_tokens)
    terms = permuted_tokens[places * is_read].float() * probs[..., None]
    return terms.where(is_read[..., None], 0).sum(1).to(permuted_tokens.dtype)


@operator
def npu_top_k_top_p(logits, p=None, k=None):
    # The docs also cap k at 1024, but the vendor passes the vocabulary's size.
    require = rules_of(VLLM_ASCEND, "worker/v2/sample/apply_top_k_top_p.py")
    require(p is not None or k is not None, "at least one of p and k")
    require(one_dtype(logits, p), "p in the dtype of the logits")
    require = rules_of(DOCS, "npu_top_k_top_p")
    require(logits.ndim == 2 and logits.dtype in FLOATS, "rows of floats")
    require(all(it is None or it.shape == logits.shape[:1] for it in (p, k)), "a p and k a row")
    rising, order = logits.sort(stable=True)
    if k is not None:
        require(k.dtype == torch.int32, "an int32 k")
        require(1 <= k.min() <= k.max() <= logits.shape[1], "k within the vocabulary")
        rising[rising < rising.gather(1, logits.shape[1] - k[:, None].long())] = -torch.inf
    if p is not None:
        rising[:, :-1][rising.softmax(1).cumsum(1)[:, :-1] <= 1 - p[:, None]] = -torch.inf
    return torch.empty_like(logits).scatter_(1, order, rising)
