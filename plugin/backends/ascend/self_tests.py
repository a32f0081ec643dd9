"""Whether torch_npu's operators, called as the backend calls them, give what torch gives."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch_npu
from torch import Tensor

from ... import ops
from ...ops.self_tests import close, noise
from . import attention
from .experts import AscendExperts
from .limits import BLOCK_SIZE, HEAD_SIZE, LATENT_SIZES

# One request, which fills block 2 and goes on in block 1. Its last rows are the queries.
LENGTH, ROWS, HEADS = BLOCK_SIZE + 9, 5, 4


def open_device() -> tuple[torch.device, str]:
    """The first visible one, and its name."""
    torch_npu.npu.set_device(device := torch.device("npu", 0))
    return device, torch_npu.npu.get_device_name(0)


def _paged(
    device: torch.device, key: Tensor, value: Tensor
) -> tuple[attention.Batch, list[Tensor]]:
    caches = [it.new_zeros(3, BLOCK_SIZE, *it.shape[1:], device=device) for it in (key, value)]
    table, at = torch.tensor([[2, 1]]), torch.arange(LENGTH)
    slots = (table[0, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE).to(device)
    attention.write(key.to(device), value.to(device), caches, slots)
    return attention.Batch([ROWS], [LENGTH], table.int().to(device), slots), caches


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    key, value = (it.float().repeat_interleave(HEADS // it.shape[1], 1) for it in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    scores += torch.full((ROWS, LENGTH), -torch.inf).triu(LENGTH - ROWS + 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def _attention(device: torch.device) -> bool:
    query, (key, value) = noise(ROWS, HEADS, HEAD_SIZE), noise(2, LENGTH, 2, HEAD_SIZE)
    batch, caches = _paged(device, key, value)
    actual = batch.attend(query.to(device), *caches, scale=0.1)
    return close(actual, _causal(query, key, value, 0.1))


def _latent_attention(device: torch.device) -> bool:
    query, key = noise(ROWS, HEADS, sum(LATENT_SIZES)), noise(LENGTH, 1, sum(LATENT_SIZES))
    (plain, rotary), (latent, rotary_key) = (it.split(LATENT_SIZES, 2) for it in (query, key))
    batch, (latents, rotary_keys) = _paged(device, latent, rotary_key)
    parts = {"query_rope": rotary.contiguous().to(device), "key_rope": rotary_keys.flatten(2)}
    actual = batch.attend(plain.to(device), latents, latents, scale=0.05, **parts)
    return close(actual, _causal(query, key, latent, 0.05))


def _norm(device: torch.device) -> bool:
    (x, residual, expected), weight = noise(3, 3, 64), noise(64)
    given = x.to(device), residual.to(device), weight.to(device)
    added, _, total = torch_npu.npu_add_rms_norm(*given, 1e-5)
    alone, _ = torch_npu.npu_rms_norm(total, given[2], 1e-5)
    ops.rms_norm.reference(expected, x, residual, weight, 1e-5)
    return close(added, expected) and close(alone, expected)


def _rotary(device: torch.device) -> bool:
    x, positions, table = noise(3, 128), torch.tensor([4, 0, 2]), noise(5, 64).cos()
    actual = torch_npu.npu_mrope(*(it.to(device) for it in (positions, x, x, table)), 64)
    ops.rotary.reference(x, positions, table, 64)
    return all(close(part, x) for part in actual)


def _experts(device: torch.device) -> bool:
    x, gate_up, down = noise(3, 64), noise(4, 128, 64) / 8, noise(4, 64, 64) / 8
    experts, weights = torch.tensor([[3, 0], [0, -1], [1, 3]]).int(), noise(3, 2).float()
    layer = SimpleNamespace(w13_weight=gate_up.to(device), w2_weight=down.to(device))
    actual = AscendExperts.mix(layer, *(it.to(device) for it in (x, weights, experts)))
    gate, up = torch.einsum("rkoi,ri->rko", gate_up[experts].float(), x.float()).chunk(2, 2)
    results = torch.einsum("rkoi,rki->rko", down[experts].float(), gate * gate.sigmoid() * up)
    return close(actual, (results * (weights * (experts >= 0))[..., None]).sum(1))


SELF_TESTS: dict[str, Callable[[torch.device], bool]] = {
    "attention": _attention,
    "latent attention": _latent_attention,
    "norm": _norm,
    "rotary": _rotary,
    "experts": _experts,
}
