"""Holds the states of a drafter's recurrent layers, outside vLLM's KV cache.

There each would take a block for every draft, and follow the target's steps. Here a request has
two slots, whatever K is and whatever the target: one for its text, and one for drafts to spoil.
There may be fewer pairs than requests. Those that wait for one share a last pair, whose drafts are
worthless.
"""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

from .... import ops
from ....runtime import logger
from .model import DraftModel

ALIGNMENT = 256
# Of the device's memory. More lets more requests draft at once, and leaves less for the KV cache.
MEMORY_SHARE = 0.05


class States:
    def __init__(self, model: DraftModel, total_memory: int) -> None:
        self.vllm = model
        names = model.draft_attn_layer_names
        self.layers = get_layers_from_vllm_config(model.vllm_config, MambaBase, names)
        for layer in self.layers.values():
            layer.volley_holds_state = True  # See `patch.drafter_states`.
        self.spec = MambaSpec(
            shapes=tuple(layer.get_state_shape()),
            dtypes=layer.get_state_dtype(),
            block_size=model.max_model_len,
            mamba_type=layer.mamba_type,
        )
        size = round_up(self.spec.page_size_bytes, ALIGNMENT)
        budget = int(MEMORY_SHARE * total_memory)
        self.num_pairs = min(max(budget // (2 * size * len(self.layers)), 1), model.max_num_reqs)
        # By request index. Each starts with the shared pair.
        self.pairs = np.full(model.max_num_reqs, self.num_pairs)
        count = 1 + 2 * (self.num_pairs + 1)
        logger.info(
            "The drafter's recurrent states take %.2f GiB, for up to %d requests at once.",
            len(self.layers) * count * size / 2**30,
            self.num_pairs,
        )
        self.pool = torch.empty(
            len(self.layers), count, size, dtype=torch.int8, device=model.device
        )
        self.table = torch.zeros(
            2 * model.max_num_reqs + 1, 1, dtype=torch.int32, device=model.device
        )

    def bind(self) -> None:
        """vLLM unbinds every layer when it makes its KV cache anew."""
        for layer, pages in zip(self.layers.values(), self.pool, strict=True):
            layer.bind_kv_cache(pages[:, None, None])
        # So configured, a layer's builder updates the first of a request's blocks in place.
        config = copy.copy(self.vllm.vllm_config)
        config.speculative_config, config.cache_config = None, copy.copy(config.cache_config)
        config.cache_config.enable_prefix_caching = False
        builder = layer.get_attn_backend().get_builder_cls()
        self.builder = builder(self.spec, list(self.layers), config, self.vllm.device)

    def slots_of(self, req_indices: np.ndarray, for_drafts: np.ndarray | bool) -> np.ndarray:
        """Slot 0 is null."""
        return 1 + 2 * self.pairs[req_indices] + for_drafts

    def release(self, req_index: int) -> None:
        self.pairs[req_index] = self.num_pairs

    def claim(self, req_indices: np.ndarray, running: Collection[int]) -> np.ndarray:
        """Gives an empty pair to each that has none, while they last. Returns who lacks one."""
        if len(waiting := req_indices[self.pairs[req_indices] == self.num_pairs]):
            free = np.setdiff1d(np.arange(self.num_pairs), self.pairs[list(running)])
            for req_index, pair in zip(waiting, free, strict=False):
                self.pairs[self.pairs == pair] = self.num_pairs  # Its last request has ended.
                self.pairs[req_index] = pair
                self.pool[:, 1 + 2 * pair : 3 + 2 * pair] = 0
        return self.pairs[req_indices] == self.num_pairs

    def branch(self, req_indices: np.ndarray) -> None:
        """Copies each request's state to its slot for drafts."""
        (_, count, size), slots = self.pool.shape, np.unique(self.slots_of(req_indices, False))
        places = (count * np.arange(len(self.pool))[:, None] + slots).ravel()
        sources = self.pool.data_ptr() + size * places
        copies = np.stack([sources, sources + size, np.full_like(sources, size)])
        ops.batch_memcpy(*async_tensor_h2d(copies, self.pool.device))

    def metadata(
        self, slots: np.ndarray, starts: np.ndarray, seq_lens: np.ndarray
    ) -> dict[str, Any]:
        """For each layer, in a pass that the drafter's buffers hold.

        starts: has an entry for each request of the pass's graph, which may be more than `slots`.
        """
        count, buffers, rows = len(starts) - 1, self.vllm.input_buffers, np.diff(starts)
        slots, seq_lens = (
            np.pad(it, (0, count - len(it))).astype(np.int32) for it in (slots, seq_lens)
        )
        async_tensor_h2d(slots[:, None], out=self.table[:count])
        common = CommonAttentionMetadata(
            query_start_loc=buffers.query_start_loc[: count + 1],
            query_start_loc_cpu=torch.from_numpy(starts),
            seq_lens=buffers.seq_lens[:count],
            num_reqs=count,
            num_actual_tokens=int(np.where(rows, rows, rows.max()).sum()),
            max_query_len=int(rows.max()),
            max_seq_len=int(seq_lens.max()),
            block_table_tensor=self.table[:count],
            slot_mapping=self.table[:0, 0],
            is_prefilling=torch.zeros(count, dtype=torch.bool),
            seq_lens_cpu_upper_bound=torch.from_numpy(seq_lens),
        )
        return dict.fromkeys(self.layers, self.builder.build(0, common))
