"""The one list of cases that every implementation of an op must pass."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vllm_volley import ops
from vllm_volley.ops.cpu.packing import pack, pack_quantized, quantize
from vllm_volley.ops.registry import Op
from vllm_volley.ops.weight_formats import (
    FLOAT4,
    FLOAT8,
    FOR_DRAFTERS,
    INT4,
    INT8,
    TO_INT8,
    Quantized,
    Rounding,
)

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Case(NamedTuple):
    op: Op
    make_arguments: Callable[[], dict]

    def __str__(self):
        settings = "-".join(map(str, self.make_arguments.args))
        return f"{self.op.name}-{settings}".replace("torch.", "").replace(" ", "")


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def strided(dtype, rows, width):
    """Rows that are a slice of wider ones, as q, k and v are."""
    return randn(dtype, rows, width + 7)[:, 3 : 3 + width]


def _random_codes(weight_format, group_size, has_zeros, scatters, weight):
    """As a checkpoint may have them. Scattered, the groups are cut as a rank's share cuts them."""
    (outputs, inputs), top = weight.shape, 2**weight_format.bits
    codes = torch.randint(top, weight.shape, dtype=torch.uint8)
    if weight_format == FLOAT8:
        codes[codes & 127 == 127] = 1
    groups = (
        torch.randperm(2 * inputs)[:inputs] if scatters else torch.arange(inputs)
    ) // group_size
    shape = outputs, int(groups.max()) + 1
    largest = weight_format.values(torch.tensor([min(top // 2 - 1, 126)]).byte())
    scales = (torch.randn(shape) / largest / inputs**0.5).bfloat16().float()
    if not has_zeros:
        return Quantized(weight_format, codes, scales, None, groups)
    zeros = torch.randint(top, shape).float() if weight_format.zero else None
    return Quantized(weight_format, codes, (1.001 * scales).half().float(), zeros, groups)


# Each makes a quantized matrix from one of floats.
QUANTIZED = {
    "int8": lambda weight: quantize(weight, TO_INT8),
    "int8 for drafters": lambda weight: quantize(weight, FOR_DRAFTERS),
    "int4": lambda weight: quantize(weight, Rounding(INT4, 32)),
    "int4 with zeros": lambda weight: quantize(weight, Rounding(INT4, 32, has_zeros=True)),
    "int4 scattered": partial(_random_codes, INT4, 128, True, True),
    "int8 in 64s": partial(_random_codes, INT8, 64, True, False),
    "int8 in 32s": partial(_random_codes, INT8, 32, True, False),
    "float8 by channel": partial(_random_codes, FLOAT8, 9999, True, False),
    "float4": partial(_random_codes, FLOAT4, 32, False, False),
}
FORMATS = "original", *QUANTIZED


def packed(dtype, outputs, inputs, weight_format="original"):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    if weight_format == "original":
        return pack(weight)
    return pack_quantized(QUANTIZED[weight_format](weight))


def linear(dtype, weight_format, rows, inputs, outputs):
    return {
        "out": randn(dtype, rows, outputs),
        "x": strided(dtype, rows, inputs),
        "bias": randn(dtype, outputs) if rows % 2 else None,
        **packed(dtype, outputs, inputs, weight_format)._asdict(),
    }


def grouped_linear(dtype, counts, inputs, outputs, weight_format="original"):
    matrices = [packed(dtype, outputs, inputs, weight_format) for _ in counts]
    if weight_format == "int4":
        matrices = [it._replace(order=torch.randperm(inputs).int()) for it in matrices]
    columns = zip(*(it.tensors for it in matrices), strict=True)
    return {
        "out": randn(dtype, sum(counts), outputs),
        "x": strided(dtype, sum(counts), inputs),
        "starts": torch.tensor([0, *counts]).cumsum(0),
        **matrices[0].map(lambda _: torch.stack(next(columns)))._asdict(),
    }


def add_low_rank(dtype, rows, inputs, rank, widths):
    """With no inputs, x has been through the first factor, as an embedding's has."""
    return {
        "out": randn(dtype, rows, sum(widths)),
        "x": strided(dtype, rows, inputs or rank),
        "slots": torch.randint(-1, 3, [rows]).repeat_interleave(torch.randint(1, 9, [rows]))[:rows],
        "downs": [randn(dtype, 3, inputs, rank) / inputs**0.5 for _ in widths if inputs],
        "ups": [randn(dtype, 3, rank, width) / rank**0.5 for width in widths],
    }


def rms_norm(dtype, rows, width, with_residual, plus_one):
    return {
        "out": randn(dtype, rows, width),
        "x": strided(dtype, rows, width),
        "residual": randn(dtype, rows, width) if with_residual else None,
        "weight": randn(dtype, width),
        "epsilon": 0.01,
        "plus_one": plus_one,
    }


def silu_and_mul(dtype, rows, width):
    x = strided(dtype, rows, 2 * width).mul_(4)
    x[0, :5] = torch.tensor([-200, -20, 0, 200, torch.nan])
    return {"out": randn(dtype, rows, width), "x": x}


def rotary(dtype, rows, heads, head_size, rotary_dim):
    angles = torch.rand(50, rotary_dim // 2) * 6
    return {
        "x": randn(dtype, rows, heads * head_size),
        "positions": torch.randint(50, (rows,)),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype),
        "head_size": head_size,
    }


def write_kv(dtype, rows, heads, head_size, block_size):
    slots = torch.randperm(9 * block_size)[:rows]
    slots[1::4] = -1
    return {
        "cache": randn(dtype, 9, heads, block_size, 2 * head_size),
        "key": strided(dtype, rows, heads * head_size),
        "value": strided(dtype, rows, heads * head_size),
        "slot_mapping": slots,
    }


# (rows, length): a prefill, a chunk, decodes at a block's edges, an empty request, verifications.
MIXED_BATCH = ((37, 37), (20, 150), (1, 1), (1, 16), (1, 17), (0, 0), (6, 67), (9, 130))


def paged_attention(
    dtype, heads, kv_heads, head_size, block_size, window, soft_cap, causal=True, sinks=False
):
    rows, lengths = torch.tensor(MIXED_BATCH, dtype=torch.int32).T
    width = -(-int(lengths.max()) // block_size)
    table = torch.randperm(len(rows) * width, dtype=torch.int32).view(len(rows), width)
    # Every other block, as when layers are interleaved. Unwritten slots are NaN, so a read shows.
    cache = torch.full((table.numel(), 2, kv_heads, block_size, 2 * head_size), torch.nan)
    cache = cache.to(dtype)[:, 0]
    for blocks, length in zip(table, lengths.tolist(), strict=True):
        at = torch.arange(length)
        key, value = randn(dtype, 2, length, kv_heads * head_size)
        ops.write_kv.reference(
            cache, key, value, blocks[at // block_size] * block_size + at % block_size
        )
    return {
        "out": randn(dtype, int(rows.sum()), heads * head_size),
        "query": strided(dtype, int(rows.sum()), heads * head_size),
        "cache": cache,
        "query_start_loc": torch.tensor([0, *rows.cumsum(0)], dtype=torch.int32),
        "seq_lens": lengths.contiguous(),
        "block_table": table,
        "scale": 2 / head_size**0.5,
        "soft_cap": soft_cap,
        "window": window,
        "causal": causal,
        "sinks": 3 * torch.randn(heads) if sinks else None,
    }


def check_overflow(attend, dtype, kv_heads, window, part):
    """Spoils one token at a time. The rows that do not see it must keep their bits."""
    rows, length, table = 14, 37, torch.tensor([[2, 0, 1]], dtype=torch.int32)
    query, (key, value) = randn(dtype, rows, 6 * 72), randn(dtype, 2, 48, kv_heads * 72)
    slots = (table.T * 16 + torch.arange(16)).flatten()
    batch = torch.tensor([0, rows]).int(), torch.tensor([length]).int(), table

    def run(key, value):
        out, cache = torch.empty_like(query), torch.empty(3, kv_heads, 16, 2 * 72, dtype=dtype)
        ops.write_kv(cache, key, value, slots)
        attend(out, query, cache, *batch, 0.1, 0.0, window)
        return out

    clean = run(key, value)
    # In the context, among the rows, and left past them by an earlier step.
    for position in (0, 15, 22, 24, 31, 32, 36, 37, 47):
        fault = torch.zeros_like(key)
        fault[position] = torch.tensor([torch.inf, -torch.inf, torch.nan]).repeat(kv_heads * 24)
        out = run(
            key if part == "value" else key + fault, value if part == "key" else value + fault
        )
        distance = torch.arange(length - rows, length) - position
        sees = (distance >= 0) & (distance < (window or length))
        assert torch.equal(out[~sees], clean[~sees]), position
        assert not out[sees].isfinite().any(), position


# (rows, the state to resume from, those to save): prompts, decodes, drafts, no rows, padding.
STATE_BATCH = (
    (37, -1, 1),
    (2, 0, 1),
    (1, -1, 1),
    (1, 3, 1),
    (4, 3, 4),
    (2, 1, 2),
    (0, 0, 1),
    (2, 0, 2),
)


def state_batch():
    rows, resumes, saved = torch.tensor(STATE_BATCH, dtype=torch.int32).T.contiguous()
    blocks = 1 + torch.randperm(4 * len(rows), dtype=torch.int32).view(-1, 4)
    blocks[-1] = 0
    starts = torch.tensor([0, *rows]).cumsum(0).int()
    batch = {"query_start_loc": starts, "blocks": blocks, "resumes": resumes, "num_saved": saved}
    return int(starts[-1]), 1 + blocks.numel(), batch


def causal_conv(dtype, channels, taps, silu):
    rows, blocks, batch = state_batch()
    return {
        "out": randn(dtype, rows, channels),
        "x": strided(dtype, rows, channels),
        "weight": randn(dtype, taps, channels),
        "bias": None if silu else randn(dtype, channels),
        "silu": silu,
        "states": randn(dtype, blocks, 2, taps + 2, channels)[:, 1],
        **batch,
    }


def gated_delta_rule(dtype, key_heads, heads, key_size, value_size):
    rows, blocks, batch = state_batch()
    return {
        "out": randn(dtype, rows, heads * value_size),
        "qkv": strided(dtype, rows, 2 * key_heads * key_size + heads * value_size),
        "gate": strided(dtype, rows, heads * value_size),
        "strength": strided(dtype, rows, heads),
        "step": strided(dtype, rows, heads).mul_(10),
        "log_rate": torch.randn(heads) - 3,
        "step_bias": torch.randn(heads),
        "norm_weight": randn(dtype, value_size),
        "epsilon": 0.01,
        "states": torch.randn(blocks, 2, heads, key_size, value_size)[:, 1],
        **batch,
    }


LINEAR_SHAPES = [(rows, 200, 130) for rows in (1, 2, 3, 4, 5, 6, 7, 13, 32, 49, 101)]
SETTINGS = {
    linear: [
        (weight_format, *shape)
        for weight_format in FORMATS
        for shape in [*LINEAR_SHAPES, (0, 8, 8), (1, 1, 1), (6, 2048, 1024), (2, 128, 64)]
        if weight_format == "original" or shape[0] not in (13, 32, 101)
    ],
    grouped_linear: [
        ((0, 0), 8, 8),
        ((1,), 5, 3),
        ((2,) * 20, 70, 9),
        ((3, 0, 1, 60, 0), 200, 130),
        ((3, 0, 1, 60, 0), 192, 130, "int4"),
        ((2,) * 20, 200, 9, "int8 in 64s"),
    ],
    add_low_rank: [
        (9, 5, 1, (3,)),
        (40, 200, 16, (72, 24, 24)),
        (30, 0, 8, (70,)),
        (20, 3, 80, (130,)),
    ],
    rms_norm: list(itertools.product((1, 70), (5, 576), (False, True), (False, True))),
    causal_conv: [(5, 2, False), (70, 3, False), (1100, 4, True)],
    gated_delta_rule: [(1, 1, 3, 5), (2, 4, 16, 24), (1, 2, 20, 150)],
    silu_and_mul: [(1, 5), (3, 64), (40, 1000)],
    rotary: [(1, 3, 64, 64), (5, 2, 24, 24), (4, 2, 80, 20), (200, 4, 64, 64)],
    write_kv: [(1, 1, 8, 16), (60, 3, 64, 16), (33, 2, 24, 48)],
    paged_attention: [
        (4, 4, 64, 16, 0, 0.0),
        (9, 3, 64, 16, 0, 0.0),
        (8, 1, 128, 128, 0, 0.0),
        (4, 2, 80, 48, 0, 0.0),
        (2, 2, 10, 16, 1, 0.0),
        (4, 2, 64, 16, 21, 0.0),
        (4, 2, 32, 32, 100, 3.0),
        (9, 3, 64, 16, 0, 0.0, False),
        (4, 2, 32, 16, 5, 0.0, False),
        (16, 2, 64, 16, 21, 0.0, True, True),
    ],
}

CASES = [
    Case(getattr(ops, make.__name__), partial(make, dtype, *setting))
    for make, settings in SETTINGS.items()
    for dtype in FLOATS
    for setting in settings
]
