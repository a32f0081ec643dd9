"""One check for each operator. It takes the device, a dtype and sizes, and raises on a mismatch."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from .... import ops
from ....ops.pointwise import clipped_swiglu
from ....ops.self_tests import expect, noise
from ....ops.weight_formats import INT4, INT8, Quantized, StaticInput
from .. import attention, graphs, latent, layers, products, sampling
from ..experts import AscendExperts
from ..limits import BLOCK_SIZE, LATENT_SIZES
from ..router import AscendRouter

# The tokens of two requests in each kind of step. CANN picks its kernel by them.
STEPS = {"prefill": (1, 150), "decode": (1, 1), "verify": (6, 6)}
# One request is longer than the mask, and the other has just entered its second block.
LENGTHS = attention.MASK_SIZE + 50, BLOCK_SIZE + 30


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, causal: bool, sinks: Any
) -> Tensor:
    """One request's attention. The queries are those of its last tokens."""
    grouped = query.float().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.float()) * scale
    back = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    scores.masked_fill_(((back < 0) & causal) | (back.abs() >= (window or len(key))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(key.shape[1], -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), value.float()).flatten(1, 2)


def paged_attention(
    device: torch.device,
    dtype: torch.dtype,
    step: str,
    heads: int,
    kv_heads: int = 1,
    head_size: int = sum(LATENT_SIZES),
    window: int = 0,
    in_graph: bool = False,
    causal: bool = True,
    with_sinks: bool = False,
) -> None:
    """Writes a cache and attends to it. The default sizes mean latent attention."""
    is_latent, scale = head_size == sum(LATENT_SIZES), head_size**-0.5
    rows, lengths = STEPS[step], [LENGTHS[0] + window, LENGTHS[1]]
    query = noise(sum(rows), heads, head_size).to(dtype)
    key, value = noise(2, sum(lengths), kv_heads, head_size).to(dtype)
    # These keys draw all the attention of the first request's last token. They are its own and,
    # with a window, one on each side of the edge. An error of one position then changes the result.
    last, first_heads = lengths[0] - 1, query[rows[0] - 1, :: heads // kv_heads].float()
    magnet = first_heads * 16 / (scale * first_heads.square().sum(1, keepdim=True))
    key[[last, last - window + 1, last - window] if window else [last]] = magnet.to(dtype)
    cached = key.split(LATENT_SIZES, 2) if is_latent else (key, value)
    requests = query.split(rows), key.split(lengths), cached[0 if is_latent else 1].split(lengths)
    sinks = (16 + noise(heads)).float() if with_sinks else None  # As strong as those keys.
    expected = torch.cat(
        [plain_attention(*it, scale, window, causal, sinks) for it in zip(*requests, strict=True)]
    )

    width = lengths[0] // BLOCK_SIZE + 1
    table = torch.arange(2 * width, 0, -1).view(2, width)
    slots = (table[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1)
    spacing = (latent.LatentBuilder if is_latent else attention.BatchBuilder).spacing
    slots = attention.to_slots(torch.cat([slots[0, : lengths[0]], slots[1, : lengths[1]]]), spacing)
    sizes = cached[0].shape[2], cached[1].shape[2]
    memory = torch.zeros(2 * width + 1, kv_heads, BLOCK_SIZE, sum(sizes), dtype=dtype)
    caches = (latent if is_latent else attention).split_cache(memory.to(device))
    query, slots, table, *new = (
        it.to(device) for it in (query, slots, spacing * table.int(), *cached)
    )
    sinks = sinks if sinks is None else sinks.to(device)
    batch = attention.Batch(list(itertools.accumulate(rows)), list(rows), table, slots, causal)

    def run() -> Tensor:
        attention.write(new[0], new[1], caches, slots)
        if is_latent:
            return latent.attend(batch, query.split(LATENT_SIZES, 2), caches, scale)
        return batch.attend(query, caches[0], caches[1], scale, window, sinks)

    # As in an engine, a graph is captured with the shortest lengths and replayed with others.
    if in_graph:
        with graphs.on_capture_stream(device) as context:
            run()
            with graphs.capture(graph := graphs.Graph(), stream=context.stream):
                actual = run()
    batch.seq_lens[:] = lengths
    if in_graph:
        graph.replay()
    else:
        actual = run()
    expect(actual, expected)


def norm(device: torch.device, dtype: torch.dtype, size: int) -> None:
    """With a residual, without one, and over each head of a row."""
    (x, residual, expected), weight = noise(3, 6, size).to(dtype), noise(size).to(dtype)
    gain = weight.to(device)
    added, total = layers.rms_norm(x.to(device), residual.to(device), gain, 1e-5)
    ops.rms_norm.reference(expected, x, residual, weight, 1e-5)  # It leaves the sum in `residual`.
    expect(total, residual)
    expect(added, expected)
    for rows in (total, total.view(2, 3, size)):
        expect(layers.rms_norm(rows, None, gain, 1e-5).view(6, size), expected)


def activation(device: torch.device, dtype: torch.dtype, size: int) -> None:
    x = noise(3, 2 * size).to(dtype)
    expect(layers.silu_and_mul(x.to(device)), F.silu(x[:, :size].float()) * x[:, size:])


def rotary(
    device: torch.device, dtype: torch.dtype, head_size: int, rotary_size: int, is_neox: bool
) -> None:
    x, table = noise(3, 6, head_size).to(dtype), noise(5, rotary_size).cos().to(dtype)
    positions, on_device = torch.tensor([4, 0, 2]), x.to(device)
    parts = on_device[:, :4], on_device[:, 4:]
    actual = layers.rotate(positions.to(device), *parts, table.to(device), head_size, is_neox)
    lanes, expected = torch.arange(rotary_size), x.float()
    firsts, seconds = lanes.view(2, -1) if is_neox else lanes.view(-1, 2).T
    (cos, sin), a, b = table[positions, None].float().chunk(2, 2), x[..., firsts], x[..., seconds]
    expected[..., firsts], expected[..., seconds] = a * cos - b * sin, b * cos + a * sin
    expect(torch.cat(actual, 1), expected)


def experts(
    device: torch.device,
    dtype: torch.dtype,
    count: int,
    per_token: int,
    hidden_size: int,
    size: int,
    expert_parallel: bool,
    like_gpt_oss: bool = False,
) -> None:
    x, weights = noise(3, hidden_size).to(dtype), noise(3, per_token).float().softmax(1)
    gate_up = (noise(count, 2 * size, hidden_size) * hidden_size**-0.5).to(dtype)
    down = (noise(count, hidden_size, size) * size**-0.5).to(dtype)
    chosen = noise(3, count).topk(per_token).indices.int()
    if expert_parallel:  # One token has one expert on another rank, and one has all of them there.
        chosen[0, 0] = chosen[1] = -1
    layer = SimpleNamespace(
        w13_weight=gate_up.to(device),
        w2_weight=down.to(device),
        expert_map=object() if expert_parallel else None,
        activation=MoEActivation.SWIGLUOAI if like_gpt_oss else MoEActivation.SILU,
    )
    biases = [like_gpt_oss * noise(*it.shape[:2]).to(dtype) for it in (gate_up, down)]
    if like_gpt_oss:
        layer.w13_bias, layer.w2_bias = (it.to(device) for it in biases)
    method: Any = SimpleNamespace(stacks={})
    actual = AscendExperts.mix(method, layer, *(it.to(device) for it in (x, weights, chosen)))
    expected = torch.zeros(x.shape)
    for row, choice in (chosen >= 0).nonzero():
        expert = chosen[row, choice]
        both = gate_up[expert].float() @ x[row].float() + biases[0][expert]
        inner = clipped_swiglu(both[None])[0] if like_gpt_oss else F.silu(both[:size]) * both[size:]
        expected[row] += weights[row, choice] * (down[expert].float() @ inner + biases[1][expert])
    expect(actual, expected)


def router(device: torch.device, dtype: torch.dtype, has_bias: bool, **settings: Any) -> None:
    """The logits are evenly spaced, so that no rounding could choose another expert."""
    count, seeded = settings["global_num_experts"], torch.Generator().manual_seed(0)
    ranks = torch.stack([torch.randperm(count, generator=seeded) for _ in range(5)])
    logits = ((ranks - count // 2) / 32).to(dtype if count <= 256 else torch.float32)
    bias = torch.rand(count, generator=seeded) / 4

    def weights(kind: type, place: Any) -> Tensor:
        own = bias.to(place) if has_bias else None
        routing = kind(use_grouped_topk=True, e_score_correction_bias=own, **settings)
        scores, chosen = routing._compute_routing(None, logits.to(place), None)
        return torch.zeros(5, count).scatter(1, chosen.cpu().long(), scores.cpu().float())

    actual, expected = weights(AscendRouter, device), weights(CPURouter, "cpu")
    expect(actual / expected.max(), expected / expected.max())


def _quantized(bits: int, outputs: int, inputs: int) -> Quantized:
    weight_format = {4: INT4, 8: INT8}[bits]
    codes = (noise(outputs, inputs).float().cos() + 1) * (2**bits - 1) / 2
    scales = (2 + noise(outputs, 1).float().sin()) / (2**bits * inputs**0.5)
    return Quantized(weight_format, codes.round().byte(), scales, None, torch.zeros(inputs).long())


def _in_steps(rows: int, inputs: int) -> Tensor:
    """Whole numbers up to 127, which every row reaches, so that rounding them loses nothing."""
    steps = (100 * noise(rows, inputs).float().sin()).round()
    return steps.index_fill(1, torch.tensor([0]), 127)


def quantized_linear(
    device: torch.device, dtype: torch.dtype, bits: int, is_static: bool, inputs: int, outputs: int
) -> None:
    matrix, x = _quantized(bits, outputs, inputs), _in_steps(5, inputs) / 64
    if is_static:
        matrix, x = matrix._replace(static_input=StaticInput(1 / 64, 9)), x - 9 / 64
    else:
        x[1] /= 4
    bias = noise(outputs).to(dtype)
    actual = products.linear(matrix, dtype)(x.to(device, dtype), bias.to(device))
    expect(actual, x @ matrix.values().T + bias)


def quantized_experts(
    device: torch.device, dtype: torch.dtype, bits: int, inputs: int, outputs: int
) -> None:
    """One expert has no tokens, and one token is another rank's."""
    whole, counts = _quantized(bits, 3 * outputs, inputs), [2, 0, 3]
    matrices = [whole.part(slice(i * outputs, (i + 1) * outputs), slice(None)) for i in range(3)]
    x = _in_steps(6, inputs) / torch.tensor([64, 128]).repeat(3)[:, None]
    stack = products.stack([[it] for it in matrices], dtype)
    actual = stack(x.to(device, dtype), torch.tensor(counts).to(device))
    pairs = zip(x[:5].split(counts), matrices, strict=True)
    expect(actual[:5], torch.cat([rows @ matrix.values().T for rows, matrix in pairs]))


def top_k_top_p(device: torch.device, vocab_size: int) -> None:
    """Each alone and both, with a row for which k is the whole vocabulary and one where p is 1."""
    logits = torch.randn(4, vocab_size, generator=torch.Generator().manual_seed(0))
    k = torch.tensor([2, 20, 2000, vocab_size], dtype=torch.int32).clamp(max=vocab_size)
    p = torch.tensor([1.0, 0.9, 0.5, 0.8])
    for given in ((k, None), (None, p), (k, p)):
        on_device = [None if it is None else it.to(device) for it in given]
        actual = sampling.top_k_top_p(logits.to(device), on_device[0], on_device[1]).cpu()
        expected = apply_top_k_top_p_pytorch(logits.clone(), *given)
        # Rounding may move top-p's edge by a token or two, so compare the whole distributions.
        expect((actual.softmax(1) - expected.softmax(1)).abs().sum(1), torch.zeros(4))
