"""vLLM's Llama, with its decoder layers run by one native call."""

import functools
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import llama

from ...ops.cpu.decoder import Decoder, Layer, Projection
from ...runtime import logger
from ..base.adapters import factors
from ..base.quantization.products import QuantizedLinear
from .parameters import derived


class LlamaForCausalLM(llama.LlamaForCausalLM):
    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        batches = get_forward_context().attn_metadata
        if batches is None or self.decoder is None:
            return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if inputs_embeds is None:
            inputs_embeds = self.embed_input_ids(input_ids)
        # A KV connector may move a layer at a time.
        connector = has_kv_transfer_group() and get_kv_transfer_group()
        moved = self.attention_names if connector and connector.has_connector_metadata() else ()
        for name in moved:
            connector.wait_for_layer_load(name)
        hidden, residual, features = self.decoder(
            inputs_embeds,
            positions,
            [batches[name] for name in self.attention_names],
            self.model.aux_hidden_state_layers,
            self.adapters and self.adapters.slots(len(positions)),
        )
        for name, layer in zip(moved, self.model.layers, strict=False):
            connector.save_kv_layer(name, layer.self_attn.attn.kv_cache, batches[name])
        hidden, _ = self.model.norm(hidden, residual)
        return (hidden, features) if features else hidden

    @functools.cached_property
    def attention_names(self) -> list[str]:
        return [layer.self_attn.attn.layer_name for layer in self.model.layers]

    @functools.cached_property
    def adapters(self) -> Any:
        """A `base.adapters.Adapters`, or None without LoRA."""
        return next(filter(None, (vars(it).get("punica_wrapper") for it in self.modules())), None)

    @derived
    def decoder(self) -> Decoder | None:
        """Made on the first real pass, when the weights are packed and the cache is bound."""
        if self.model.end_layer - self.model.start_layer < len(self.model.layers):  # One stage.
            return None
        if self.model.layers[0].self_attn.o_proj.tp_size > 1:  # Each layer has two collectives.
            return None
        rotary = self.model.layers[0].self_attn.rotary_emb
        if type(rotary).forward_native is not RotaryEmbedding.forward_native:
            logger.info("%s has no fused kernel, so layers run one by one.", type(rotary).__name__)
            return None
        if any(
            isinstance(getattr(it, "quant_method", 0), QuantizedLinear) for it in self.modules()
        ):
            logger.info("A fused matrix is quantized in unlike parts, so layers run one by one.")
            return None
        return Decoder([_describe(layer) for layer in self.model.layers])


def _describe(layer: llama.LlamaDecoderLayer) -> Layer:
    def projection(linear: Any) -> Projection:
        product = linear.quant_method.product
        stacked = (vars(linear).get(name, ()) for name in ("lora_a_stacked", "lora_b_stacked"))
        return Projection(product.packed, linear.bias, product.outputs, *map(factors, stacked))

    attention = layer.self_attn
    return Layer(
        attention_norm=layer.input_layernorm.weight,
        qkv=projection(attention.qkv_proj),
        cos_sin=attention.rotary_emb.cos_sin_cache,
        cache=attention.attn.kv_cache,
        scale=attention.attn.impl.scale,
        window=attention.attn.impl.window,
        attention_out=projection(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=projection(layer.mlp.gate_up_proj),
        down=projection(layer.mlp.down_proj),
        epsilon=layer.input_layernorm.variance_epsilon,
    )
