"""Works out, once a step, which tokens and states each recurrent layer's operators take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from ..base.recurrent import StateBuilder


class Group(NamedTuple):
    """The requests that one form of the delta rule serves."""

    is_chunked: bool
    # The most tokens that one of them has.
    longest: int
    requests: Tensor
    lengths: Tensor
    rows: Tensor
    # In the operator's own tensor of states: where each request starts from, and every place.
    firsts: Tensor
    places: Tensor
    # For each place: its request, and which of that request's blocks takes the state left there.
    owners: Tensor
    columns: Tensor


class Layout(NamedTuple):
    """All that the host knows. It depends only on how many tokens each request has, and saves.

    The convolution reads from every request's fetched state, followed by the step's tokens. `reads`
    has each tap of each token, then each token of each new state. A read of a state moves on by its
    request's number of accepted drafts: `shifted_by` is that request, or else one past the last.
    """

    requests: Tensor
    reads: Tensor
    shifted_by: Tensor
    groups: list[Group]

    @classmethod
    def of(cls, rows: np.ndarray, saved: np.ndarray, taps: int, width: int, device: Any) -> Any:
        """width: the tokens in a convolution's state."""

        def sent(*arrays: np.ndarray) -> tuple[Tensor, ...]:
            joined = async_tensor_h2d(np.concatenate(arrays), device, torch.int64)
            return joined.split([len(array) for array in arrays])

        requests, starts, reach = np.arange(len(rows)), rows.cumsum() - rows, taps - 1
        owners = requests.repeat(rows)
        offsets = np.arange(len(owners)) - starts[owners]
        # Counted from the start of the state that a request resumes from.
        of_rows = offsets + np.arange(taps)[:, None]
        of_states = np.minimum(
            (rows + 1 - saved)[:, None] + np.arange(width), rows[:, None] + reach - 1
        )
        tokens = np.append(of_rows, of_states)
        readers = np.append(np.tile(owners, taps), requests.repeat(width))
        in_rows = len(rows) * width + starts[readers] + tokens - reach
        reads = np.where(tokens < reach, readers * width + tokens, in_rows)

        groups = []
        for is_chunked in np.unique(saved < rows).tolist():
            is_member = (saved < rows) == is_chunked
            own, own_rows = np.flatnonzero(is_member), np.flatnonzero(is_member[owners])
            keepers = own.repeat(saved[own])
            firsts = saved[own].cumsum() - saved[own]
            places = np.arange(len(keepers))
            columns = places - firsts.repeat(saved[own])
            parts = sent(own, rows[own], own_rows, firsts, places, keepers, columns)
            groups.append(
                Group(is_chunked, int(rows[own].max()), parts[0], parts[1].int(), *parts[2:])
            )
        shifted_by = np.where(tokens < reach, readers, len(rows))
        arrays = sent(requests, reads, shifted_by)
        return cls(arrays[0], arrays[1], arrays[2], groups)


class Plan(NamedTuple):
    layout: Layout
    # As in `StateBatch`, but int64.
    blocks: Tensor
    resumes: Tensor

    @classmethod
    def largest(cls, num_tokens: int, num_reqs: int, taps: int, width: int, device: Any) -> "Plan":
        """All requests but one verify the most drafts, and that is a prompt. None has a state."""
        verified = width - taps + 2
        count = min(num_reqs - 1, (num_tokens - 1) // verified)
        rows = np.array([verified] * count + [num_tokens - count * verified])
        layout = Layout.of(rows, np.append(rows[:-1], 1), taps, width, device)
        blocks = torch.zeros(len(rows), verified, dtype=torch.int64, device=device)
        return cls(layout, blocks, blocks[:, 0] - 1)


class PlanBuilder(StateBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        self.sizes = layer.convolution.weight.shape[2], self.kv_cache_spec.shapes[0][0]
        # Graphs read these, so they are rewritten in place, or kept.
        count = self.vllm_config.scheduler_config.max_num_seqs
        self.blocks = torch.zeros(count, self.most_saved, dtype=torch.int64, device=self.device)
        self.resumes = torch.zeros(count, dtype=torch.int64, device=self.device)
        self.decoding: dict[tuple[int, int], Layout] = {}

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        *args: Any,
        **kwargs: Any,
    ) -> Plan:
        common = common_attn_metadata
        batch = super().build(common_prefix_len, common, *args, **kwargs)
        rows, saved = np.diff(common.query_start_loc_cpu.numpy()), batch.num_saved.numpy()
        # A request that only pads a graph has no tokens, but the graph has room for it.
        saved[rows == 0] = rows[rows == 0] = common.max_query_len
        is_real = batch.query_start_loc.diff() > 0
        blocks = self.blocks[: len(rows)].copy_(batch.blocks * is_real[:, None])
        resumes = self.resumes[: len(rows)].copy_(batch.resumes)

        key, is_uniform = (len(rows), common.max_query_len), (saved == common.max_query_len).all()
        if not (is_uniform and (layout := self.decoding.get(key))):
            layout = Layout.of(rows, saved, *self.sizes, self.device)
        if is_uniform:
            self.decoding[key] = layout
        return Plan(layout, blocks, resumes)
