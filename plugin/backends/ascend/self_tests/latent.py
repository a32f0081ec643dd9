"""The checks of latent attention's prologue, and of its expanded keys."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.self_tests import expect, noise
from .. import latent, latent_layer
from ..attention import Batch
from ..limits import BLOCK_SIZE, LATENT_SIZES
from .operators import plain_attention

LATENT, ROTARY = LATENT_SIZES


def prologue(device: torch.device, dtype: torch.dtype, heads: int) -> None:
    query, keys = noise(3, heads, ROTARY).to(dtype), noise(3, LATENT + ROTARY).to(dtype)
    angles, gain = noise(3, ROTARY).cos().to(dtype), noise(LATENT).to(dtype)
    slots = torch.tensor([BLOCK_SIZE + 5, 7, BLOCK_SIZE - 1])

    def rotated(x: Tensor) -> Tensor:
        (cos, sin), a, b = angles[:, None].float().chunk(2, -1), x[..., ::2], x[..., 1::2]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    memory = torch.zeros(2, 1, BLOCK_SIZE, LATENT + ROTARY, dtype=dtype)
    caches = latent.split_cache(memory.to(device))
    norm = SimpleNamespace(weight=gain.to(device), variance_epsilon=1e-5)
    inputs = [it.to(device) for it in (query, keys, angles, slots)]
    actual = latent_layer.prologue(inputs[0], inputs[1], inputs[2], norm, caches, inputs[3])
    expect(actual, rotated(query))
    latents, rotary_keys = (it.cpu().flatten(0, 1)[slots] for it in caches)
    expect(latents[:, 0], F.rms_norm(keys[:, :LATENT].float(), [LATENT], gain.float(), 1e-5))
    expect(rotary_keys, rotated(keys[:, None, LATENT:]))


def expanded_keys(device: torch.device, heads: int) -> None:
    """A whole prompt, and the later part of another, with room for half of their keys."""
    rows, lengths, size = [20, 180], [20, 300], latent_layer.EXPANDED_SIZES[0]
    table, scale = torch.tensor([[4, 0, 0], [3, 1, 2]], dtype=torch.int32), size**-0.5
    memory = noise(5, 1, BLOCK_SIZE, LATENT + ROTARY)
    query, projections = noise(200, heads, size + ROTARY), noise(2, heads, size, LATENT) / 32
    expected = []
    for own, length, blocks in zip(query.split(rows), lengths, table, strict=True):
        latents, rotary = (it[blocks].flatten(0, 1)[:length] for it in latent.split_cache(memory))
        keys, values = torch.einsum("kl,phsl->pkhs", latents[:, 0].float(), projections.float())
        keys = torch.cat([keys, rotary.expand(-1, heads, -1)], -1)
        expected.append(plain_attention(own, keys, values, scale, 0, True, None))

    prompts = latent_layer.Prompts.of(Batch([20, 200], lengths, table.to(device), table[0]))
    assert prompts
    (plain, rotary), (to_keys, to_values) = query.to(device).split(size, -1), projections.to(device)
    caches = latent.split_cache(memory.to(device))
    actual = latent_layer.attend_expanded(
        prompts, (plain, rotary), caches, (to_keys, to_values), scale, sum(lengths) // 2
    )
    expect(actual, torch.cat(expected))
