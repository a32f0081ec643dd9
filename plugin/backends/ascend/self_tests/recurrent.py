"""The checks of the recurrent layers, on one step that has a request of every kind."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .... import ops
from ....ops.recurrent import StateBatch
from ....ops.self_tests import expect, noise
from .. import recurrent
from ..state_plans import Layout, Plan

# A prompt of several chunks, the rest of another, a decoding request, and one that verifies drafts.
ROWS, NUM_SAVED, RESUMES = (150, 3, 1, 8), (1, 1, 1, 8), (-1, 0, 5, 2)
NUM_BLOCKS = 1 + len(ROWS) * max(NUM_SAVED)


def _step(device: torch.device, taps: int, width: int) -> tuple[StateBatch, Plan]:
    blocks = torch.arange(NUM_BLOCKS - 1, 0, -1).view(len(ROWS), -1)
    starts, resumes = torch.tensor([0, *ROWS]).cumsum(0), torch.tensor(RESUMES)
    layout = Layout.of(np.array(ROWS), np.array(NUM_SAVED), taps, width, device)
    batch = StateBatch(starts, blocks, resumes, torch.tensor(NUM_SAVED))
    return batch, Plan(layout, blocks.to(device), resumes.to(device))


def _paged(states: Tensor, device: torch.device) -> Tensor:
    """A copy with gaps between its blocks, as in the KV cache."""
    return torch.stack([states, states], 1).to(device)[:, 1]


def convolution(device: torch.device, dtype: torch.dtype, channels: int, taps: int) -> None:
    width = taps - 2 + max(NUM_SAVED)
    batch, plan = _step(device, taps, width)
    x, expected = noise(2, sum(ROWS), channels).to(dtype)
    weight, bias = noise(taps, channels).to(dtype), noise(channels).to(dtype)
    states = noise(NUM_BLOCKS, width, channels).to(dtype)
    paged = _paged(states, device)
    actual = recurrent.convolve(x.to(device), weight.to(device), bias.to(device), True, paged, plan)
    ops.causal_conv.reference(expected, x, weight, bias, True, states, *batch)
    expect(actual, expected)
    for block, saved in zip(batch.blocks[:, 0].tolist(), NUM_SAVED, strict=True):
        expect(paged[block, : taps - 2 + saved], states[block, : taps - 2 + saved])


def delta_rule(
    device: torch.device,
    dtype: torch.dtype,
    key_heads: int,
    heads: int,
    key_size: int,
    value_size: int,
    state_dtype: torch.dtype,
) -> None:
    """Some heads forget almost at once, as in real models, though the docs want milder decays."""
    count, (batch, plan) = sum(ROWS), _step(device, 2, 1)
    qkv = noise(count, 2 * key_heads * key_size + heads * value_size).to(dtype)
    gate, expected = (noise(2, count, heads * value_size) / 4).to(dtype)
    weights = torch.linspace(-4, 2.5, heads), noise(heads).float(), noise(value_size).to(dtype)
    inputs: list[Any] = [qkv, gate, *noise(2, count, heads).to(dtype), *weights]
    states = noise(NUM_BLOCKS, heads, value_size, key_size).to(state_dtype) / 4
    paged, states = _paged(states, device), states.mT.float()
    on_device: list[Any] = [*(it.to(device) for it in inputs), 1e-3, paged, plan]
    actual = recurrent.gated_delta_rule(*on_device)
    inputs += [1e-3, states, *batch]
    ops.gated_delta_rule.reference(expected, *inputs)
    expect(actual, expected)
    expect(paged.cpu().mT, states)
