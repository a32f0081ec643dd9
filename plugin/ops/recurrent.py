"""The layers that carry a state from token to token: a short convolution, and Gated DeltaNet."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op

NULL_BLOCK = 0
# Added to the squared length of a query or a key, before it is scaled to a length of 1.
UNIT_EPSILON = 1e-6


class StateBatch(NamedTuple):
    """Where the requests of a pass find and leave their states. All are int32.

    A pass that verifies drafts saves the state after each token, and the next pass resumes from the
    one after the last accepted token. A pass over a prompt saves only its last.
    """

    # [requests + 1]
    query_start_loc: Tensor
    # [requests, the most that one saves]. A request whose first block is null is skipped.
    blocks: Tensor
    # [requests]: which of the states that its last pass saved to resume from, or -1 for none.
    resumes: Tensor
    # [requests]: after how many of its last tokens to save one.
    num_saved: Tensor


def _requests(*batch: Tensor) -> Iterator[tuple[slice, list[int], int, int]]:
    starts, *rest = (tensor.tolist() for tensor in batch)
    for span, blocks, resume, saved in zip(itertools.pairwise(starts), *rest, strict=True):
        if span[0] < span[1] and blocks[0] != NULL_BLOCK:
            yield slice(*span), blocks, resume, saved


@op("out", "states")
def causal_conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    states: Tensor,
    query_start_loc: Tensor,
    blocks: Tensor,
    resumes: Tensor,
    num_saved: Tensor,
) -> None:
    """Convolves each channel of x with its own last inputs. The last four are a `StateBatch`.

    weight: [taps, channels], where the last tap is for a token itself.
    states: [blocks, tokens, channels]. A state is the last taps - 1 inputs, so a request's states
    overlap in its first block: number i starts i tokens in.
    """
    reach = len(weight) - 1
    for rows, (block, *_), resume, saved in _requests(query_start_loc, blocks, resumes, num_saved):
        before = states[block, resume : resume + reach] if resume >= 0 else 0 * weight[1:]
        inputs = torch.cat([before, x[rows]])
        total = (inputs.float().unfold(0, reach + 1, 1) * weight.T).sum(2)
        total += 0 if bias is None else bias
        out[rows] = F.silu(total) if silu else total
        states[block, : reach - 1 + saved] = inputs[1 - reach - saved :]


@op("out", "states")
def gated_delta_rule(
    out: Tensor,
    qkv: Tensor,
    gate: Tensor,
    strength: Tensor,
    step: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    states: Tensor,
    query_start_loc: Tensor,
    blocks: Tensor,
    resumes: Tensor,
    num_saved: Tensor,
) -> None:
    """Gated DeltaNet (Yang et al., 2024) and its gated norm. The last four are a `StateBatch`.

    A head's state maps keys to values. At each token it decays, and then moves part of the way
    towards mapping the token's key to its value.

    out, gate: [tokens, heads * value_size].
    qkv: each token's queries, keys and values. Neighbouring heads may share a query and a key.
    strength, step: [tokens, heads], before a sigmoid and a softplus. Checkpoints call them b and a.
    log_rate, step_bias: [heads] float32. Checkpoints call them A_log and dt_bias.
    states: [blocks, heads, key_size, value_size] float32. Number i is in a request's block i.
    """
    _, heads, key_size, value_size = states.shape
    pairs, values = qkv.float().tensor_split([qkv.shape[1] - heads * value_size], 1)
    pairs, values = pairs.unflatten(1, (2, -1, key_size)), values.unflatten(1, (heads, -1))
    pairs = pairs * torch.rsqrt(pairs.square().sum(3, keepdim=True) + UNIT_EPSILON)
    queries, keys = pairs.repeat_interleave(heads // pairs.shape[2], 2)[..., None].unbind(1)
    decays = torch.exp(-log_rate.exp() * F.softplus(step + step_bias))
    for rows, own, resume, saved in _requests(query_start_loc, blocks, resumes, num_saved):
        state = states[own[resume]] if resume >= 0 else torch.zeros_like(states[0])
        for row in range(rows.start, rows.stop):
            state = state * decays[row, :, None, None]
            error = values[row] - (state * keys[row]).sum(1)
            state += keys[row] * (error * strength[row, :, None].float().sigmoid())[:, None]
            states[own[max(row - rows.stop + saved, 0)]] = state
            read = (state * queries[row]).sum(1) * key_size**-0.5
            normed = F.rms_norm(read, [value_size], norm_weight.float(), epsilon)
            out[row] = normed.flatten() * F.silu(gate[row].float())
