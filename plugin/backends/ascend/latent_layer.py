"""The whole latent attention layer, with a fused prologue and expanded keys for prompts.

The prologue norms, rotates and caches a token's keys in one operator. Expanded keys give each head
its own again, which takes a third of the absorbed form's arithmetic for each query and key.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.torch_utils import async_tensor_h2d

from . import latent
from .attention import CAUSAL, Batch, causal_mask
from .limits import BLOCK_SIZE, MAX_DRAFTS

# The sizes of a head's keys and values that the attention operator takes beside a rotary part.
EXPANDED_SIZES = 128, 128
# Expanding a key costs as much as it saves for this many queries.
BREAK_EVEN = 171


def prologue(
    rotary_query: Tensor,
    keys: Tensor,
    angles: Tensor,
    norm: Any,
    caches: list[Tensor],
    slots: Tensor,
) -> Tensor:
    """Writes the cache, and returns the rotated queries.

    keys: [tokens, latent and rotary size]. angles: each token's cosines, and then its sines. The
    operators put a pair's first parts before the second ones, in queries and keys alike.
    """
    cos, sin = (torch.cat([it, it], -1)[:, None, None] for it in angles.chunk(2, -1))
    torch_npu.npu_kv_rmsnorm_rope_cache(
        keys.contiguous()[:, None, None],
        norm.weight,
        cos,
        sin,
        slots.long(),
        *reversed(caches),
        epsilon=norm.variance_epsilon,
        cache_mode="PA",
    )
    return torch_npu.npu_interleave_rope(rotary_query.contiguous()[:, :, None], cos, sin)[:, :, 0]


@dataclasses.dataclass
class Prompts:
    """The last requests of a step, for which expanded keys pay."""

    # How many requests and tokens come before them.
    first: int
    first_row: int
    query_ends: list[int]
    key_ends: list[int]
    # Of every key of theirs.
    slots: Tensor

    @classmethod
    def of(cls, batch: Batch) -> "Prompts | None":
        rows, lengths = np.diff([0, *batch.query_ends]), np.array(batch.seq_lens)
        # A verification never counts, so that a graph holds only the absorbed form.
        pays = (rows > 1 + MAX_DRAFTS) & (rows >= lengths.clip(max=BREAK_EVEN))
        if (first := len(rows) - int(pays[::-1].cumprod().sum())) == len(rows):
            return None
        owners = np.arange(first, len(rows)).repeat(lengths[first:])
        positions = np.concatenate([np.arange(length) for length in lengths[first:]])
        places = np.stack([owners, *np.divmod(positions, BLOCK_SIZE)])
        owners, blocks, offsets = async_tensor_h2d(places, batch.block_table.device, torch.int64)
        slots = batch.block_table[owners, blocks] * BLOCK_SIZE + offsets
        ends = (it[first:].cumsum().tolist() for it in (rows, lengths))
        return cls(first, int(rows[:first].sum()), next(ends), next(ends), slots)


def attend_expanded(
    prompts: Prompts,
    query: tuple[Tensor, Tensor],
    caches: list[Tensor],
    projections: tuple[Tensor, Tensor],
    scale: float,
    budget: int,
) -> Tensor:
    """projections: to keys and to values, each [heads, size, latent size].

    It takes a few heads at a time, so that a long text's keys fit in those of `budget` tokens.
    """
    latents, rotary_keys = (it.flatten(0, 2).index_select(0, prompts.slots) for it in caches)
    heads, results = query[0].shape[1], []
    count = min(max(heads * budget // len(latents), 1), heads)
    for begin, end in itertools.pairwise([*range(0, heads, count), heads]):
        keys, values = (
            (latents @ it[begin:end].flatten(0, 1).T).unflatten(1, (end - begin, -1))
            for it in projections
        )
        plain, rotary = (it[:, begin:end].contiguous() for it in query)
        out, _ = torch_npu.npu_fused_infer_attention_score(
            plain,
            keys,
            values,
            query_rope=rotary,
            key_rope=rotary_keys[:, None].expand(-1, end - begin, -1).contiguous(),
            input_layout="TND",
            num_heads=end - begin,
            num_key_value_heads=end - begin,
            scale=scale,
            sparse_mode=CAUSAL,
            atten_mask=causal_mask(plain.device),
            actual_seq_lengths=prompts.query_ends,
            actual_seq_lengths_kv=prompts.key_ends,
        )
        results.append(out)
    return torch.cat(results, 1)


class AscendLatentLayer(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self.budget = config.scheduler_config.max_num_batched_tokens
        # Any other layer takes vLLM's way, to `latent.AscendLatentAttention`.
        self.is_fused = (
            getattr(self.rotary_emb, "is_neox_style", True) is False
            and self.g_proj is None
            and self.mla_attn.kv_sharing_target_layer_name is None
        )
        # vllm-ascend expands keys in bfloat16 alone.
        self.expands_prompts = (
            torch.get_default_dtype() == torch.bfloat16
            and (self.qk_nope_head_dim, self.v_head_dim) == EXPANDED_SIZES
        )

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        metadata = get_forward_context().attn_metadata
        if not (self.is_fused and metadata):  # Profiling has none, and vLLM's way takes more.
            return super().forward(positions, hidden_states, llama_4_scaling, skip_o_proj)
        batch: Batch = metadata[self.mla_attn.layer_name]
        # vLLM pads a head's pass to the batch of the busiest data-parallel rank.
        count = len(batch.slot_mapping)
        query, keys = self._project(hidden_states[:count])
        if llama_4_scaling is not None:
            query *= llama_4_scaling[:count]
        plain, rotary = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        angles = self.rotary_emb.cos_sin_cache[positions[:count]].to(query.dtype)
        caches = latent.split_cache(self.mla_attn.kv_cache)
        rotary = prologue(rotary, keys, angles, self.kv_a_layernorm, caches, batch.slot_mapping)

        out = query.new_zeros(len(hidden_states), self.num_heads, self.v_head_dim)
        self._attend(out[:count], batch, plain, rotary, caches)
        return out.flatten(1) if skip_o_proj else self.o_proj(out.flatten(1))[0]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The queries of each head, and the keys before their norm and rotation."""
        if self.q_lora_rank is None:
            query, keys = self.q_proj(x)[0], self.kv_a_proj_with_mqa(x)[0]
        else:
            query, keys = self.fused_qkv_a_proj(x)[0].tensor_split([self.q_lora_rank], 1)
            query = self.q_b_proj(self.q_a_layernorm(query))[0]
        return query.unflatten(1, (self.num_heads, -1)), keys

    def _attend(
        self, out: Tensor, batch: Batch, plain: Tensor, rotary: Tensor, caches: list[Tensor]
    ) -> None:
        to_keys, to_values, scale = self.mla_attn.W_UK_T, self.mla_attn.W_UV, self.mla_attn.scale
        if self.expands_prompts and "prompts" not in vars(batch):  # A step's layers share them.
            vars(batch)["prompts"] = Prompts.of(batch)
        end = len(out)
        if prompts := vars(batch).get("prompts"):
            first, end = prompts.first, prompts.first_row
            query, projections = (plain[end:], rotary[end:]), (to_keys, to_values.mT)
            out[end:] = attend_expanded(prompts, query, caches, projections, scale, self.budget)
            lengths = batch.query_ends[:first], batch.seq_lens[:first]
            batch = Batch(*lengths, batch.block_table[:first], batch.slot_mapping[:end])
        if end:
            absorbed = (plain[:end].transpose(0, 1) @ to_keys).transpose(0, 1)
            mixed = latent.attend(batch, (absorbed, rotary[:end]), caches, scale)
            out[:end] = (mixed.transpose(0, 1) @ to_values).transpose(0, 1)
