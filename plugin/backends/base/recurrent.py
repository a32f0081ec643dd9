"""Gated DeltaNet and LFM2's short convolution, as far as they are the same on the CPU and Ascend.

vLLM keeps their parameters and the blocks of their states. A backend supplies the arithmetic.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from ...ops.recurrent import StateBatch
from .limits import Limits


class StateBuilder(GDNAttentionMetadataBuilder):
    """It has that base only because vLLM gives the counts of accepted drafts to no other."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        AttentionMetadataBuilder.__init__(self, *args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self.most_saved = 1 + get_mamba_num_speculative_blocks(self.vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Any:
        """Its `num_saved` is on the host."""
        common, caches = common_attn_metadata, self.vllm_config.cache_config.enable_prefix_caching
        blocks = mamba_get_block_table_tensor(
            common.block_table_tensor,
            common.seq_lens,
            self.kv_cache_spec,
            caches,
            self.most_saved - 1,
        )
        has_state = common.seq_lens > common.query_start_loc.diff()
        resumes = has_state.int() * (1 if num_accepted_tokens is None else num_accepted_tokens) - 1
        rows = common.query_start_loc_cpu.diff()
        num_saved = torch.ones_like(rows)
        if num_decode_draft_tokens_cpu is not None:  # It is -1 in a prompt.
            num_saved = rows.where(num_decode_draft_tokens_cpu >= 0, num_saved)
        blocks = blocks[:, : self.most_saved].contiguous()
        return StateBatch(common.query_start_loc, blocks, resumes, num_saved)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        drafts = common_attn_metadata.query_start_loc_cpu.diff() - 1
        return self.build(0, common_attn_metadata, None, drafts)


class Recurrent:
    """A backend's subclass comes before one of the two layers below."""

    limits: ClassVar[Limits]
    backend: ClassVar[type]
    prefix: str
    kv_cache: tuple[Tensor, ...]
    convolution: Any
    get_state_shape: Any
    get_state_dtype: Any

    def convolve(self, x: Tensor, batch: Any, silu: bool) -> Tensor:
        """As `ops.causal_conv`, with the parameters of `convolution`."""
        raise NotImplementedError

    def get_attn_backend(self) -> type:
        return self.backend

    def get_cache_checkpoint_alignment(self) -> None:
        """A pass leaves no state from the middle of a prompt, so vLLM ends a chunk there."""

    def batch(self, x: Tensor) -> Any:
        """For the tokens `x`. None in a dummy run, which has no states."""
        metadata = get_forward_context().attn_metadata
        return metadata and metadata.get(self.prefix)


class Convolution(Recurrent, ShortConv):
    @property
    def convolution(self) -> Any:
        return self.conv

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        before, after, x = self.in_proj(hidden_states)[0].chunk(3, dim=-1)
        x = before * x
        if batch := self.batch(x):
            x = self.convolve(x, batch, silu=False)
        output[: len(x)] = self.out_proj(after * x)[0]


class DeltaNet(Recurrent, QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (self.activation, self.norm.activation, self.beta_scale) != ("silu", "silu", 1):
            self.limits.refuse("Gated DeltaNet with gates other than Qwen's")

    @property
    def convolution(self) -> Any:
        return self.conv1d

    def mix(self, qkv: Tensor, gate: Tensor, strength: Tensor, step: Tensor, batch: Any) -> Tensor:
        """As `ops.gated_delta_rule`."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor) -> Tensor:
        wide, narrow = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *parts, strength, step = self.fix_query_key_value_ordering(wide, narrow)
            wide = torch.cat([part.flatten(1) for part in parts], 1)
            strength, step = strength.contiguous(), step.contiguous()
        else:
            strength, step = self.split_ba(narrow)
        qkv, out = wide.tensor_split([self.conv_dim // self.tp_size], 1)
        if batch := self.batch(qkv):
            qkv = self.convolve(qkv, batch, silu=True)
            out = self.mix(qkv, out, strength, step, batch)
        return self.out_proj(out)[0]
