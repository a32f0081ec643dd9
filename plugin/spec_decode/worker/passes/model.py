"""A loaded draft model, with the buffers and attention groups that vLLM has set up for it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.utils import AttentionGroup

from .graphs import DraftGraphs


class DraftModel(StandaloneARSpeculator):
    """Gives the type of each attribute that Volley's drafters use."""

    graphs_class: type[DraftGraphs] = DraftGraphs
    # A module, with the methods of its architecture.
    model: Any
    vllm_config: VllmConfig
    speculative_config: SpeculativeConfig
    draft_model_config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    vocab_size: int
    hidden_size: int
    max_model_len: int
    max_model_len_gpu: Tensor
    max_num_reqs: int
    max_num_tokens: int

    # The inputs and the result of a pass. They never move, so graphs can hold them.
    input_buffers: InputBuffers
    expanded_input_ids: Tensor
    expanded_positions: Tensor
    expanded_slot_mappings: Tensor
    draft_tokens: Tensor

    # Those that follow exist once the KV cache does.
    draft_attn_layer_names: Collection[str]
    kv_cache_config: KVCacheConfig
    block_tables: BlockTables
    attn_groups: list[list[AttentionGroup]]
    attn_cg_support: Any
    model_state: Any
    supports_decode_metadata_update: bool
    prefill_cudagraph_manager: DraftGraphs

    def slots_for_attention(self, num_tokens: int | None = None) -> Tensor:
        """[groups, tokens]: those of the pass that has been laid out, where they never move."""
        return self.expanded_slot_mappings[:, :num_tokens]
