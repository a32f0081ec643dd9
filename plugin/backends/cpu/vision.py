"""The layers of a vision encoder that torch runs slowly in 16 bits."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer

from ...ops.cpu import kernels
from .attention import fresh_cache


def encode_one_at_a_time(runner: Any) -> None:
    """Some of an encoder's layers are torch's, which round a picture by those beside it."""
    together = runner.execute_mm_encoder
    runner.execute_mm_encoder = lambda items: [out for it in items for out in together([it])]


class CpuMMEncoderAttention(MMEncoderAttention):
    def _forward_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Each is [pictures, patches, ...], or with `cu_seqlens` has the pictures end to end."""
        if query.shape[1] != key.shape[1]:
            return super()._forward_sdpa(query, key, value, cu_seqlens)
        own = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        count, lengths = query.shape[:2].numel(), np.tile(own, len(query))
        queries, keys, values = (it.reshape(count, -1) for it in (query, key, value))
        cache, batch = fresh_cache(keys.unflatten(1, (-1, self.head_size)), lengths)
        kernels.write_kv(cache, keys, values, batch.slot_mapping)
        places = batch.query_start_loc, batch.seq_lens, batch.block_table
        out = queries.new_empty(queries.shape)
        kernels.paged_attention(out, queries, cache, *places, self.scale, 0, 0, causal=False)
        return out.view(query.shape)


def _convolve(layer: Any, x: Tensor) -> Tensor:
    weights = layer.weight.float(), None if layer.bias is None else layer.bias.float()
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return (F.conv2d if x.ndim == 4 else F.conv3d)(x.float(), *weights, *settings).to(x.dtype)


class CpuConv2dLayer(Conv2dLayer):
    forward_oot = _convolve


class CpuConv3dLayer(Conv3dLayer):
    forward_oot = _convolve
