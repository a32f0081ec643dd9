"""Which checks of `operators.py` a model needs, and at which sizes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from ...base.recurrent import DeltaNet, Recurrent
from .. import layers
from ..attention import AscendAttention
from ..latent import AscendLatentAttention
from ..latent_layer import AscendLatentLayer
from ..router import AscendRouter
from . import latent, operators, recurrent

# Routing is tried on all experts, but made this narrow. Two experts then try the real width.
NARROW = 32
ROUTING = ["top_k", "global_num_experts", "num_expert_group", "topk_group", "renormalize"]
ROUTING += ["scoring_func", "routed_scaling_factor"]


class Variant(NamedTuple):
    check: Callable[..., None]
    arguments: tuple[tuple[str, Any], ...]

    def run(self, device: torch.device) -> None:
        self.check(device, **dict(self.arguments))

    def describe(self) -> str:
        text = ", ".join(f"{name}={value}" for name, value in self.arguments)
        return text.replace("torch.", "")


def _variant(check: Callable[..., None], **arguments: Any) -> Variant:
    return Variant(check, tuple(arguments.items()))


def _attention(dtype: torch.dtype, **sizes: int) -> Iterator[Variant]:
    for step in operators.STEPS:
        yield _variant(operators.paged_attention, dtype=dtype, **sizes, step=step)
    for step in ("decode", "verify"):
        yield _variant(operators.paged_attention, dtype=dtype, **sizes, step=step, in_graph=True)


def _latent(dtype: torch.dtype, heads: int, expands_prompts: bool) -> Iterator[Variant]:
    yield _variant(latent.prologue, dtype=dtype, heads=heads)
    if expands_prompts:
        yield _variant(latent.expanded_keys, heads=heads)


def _experts(
    dtype: torch.dtype, count: int, per_token: int, hidden_size: int, size: int, **more: bool
) -> Iterator[Variant]:
    """With and without expert parallelism, for which the doctor has no flag."""
    names = "count", "per_token", "hidden_size", "size", "expert_parallel"
    for values in (
        (count, per_token, hidden_size, NARROW, False),
        (count, per_token, hidden_size, NARROW, True),
        (2, min(2, per_token), hidden_size, size, False),
    ):
        yield _variant(
            operators.experts, dtype=dtype, **dict(zip(names, values, strict=True)), **more
        )


def _router(router: Any, dtype: torch.dtype) -> Iterator[Variant]:
    if isinstance(router, AscendRouter) and router.is_fused:
        settings = {name: getattr(router, name) for name in ROUTING}
        has_bias = router.e_score_correction_bias is not None
        yield _variant(operators.router, dtype=dtype, has_bias=has_bias, **settings)


def _quantized(layer: Any, dtype: torch.dtype) -> Iterator[Variant]:
    """In each of the checkpoint's schemes, since only its tensors say which one the layer has."""
    for weight in layer.parameters(recurse=False):
        for scheme in layer.quant_config.schemes if hasattr(weight, "deferred") else ():
            outputs, inputs = weight.shape[-2:]
            sizes = {"dtype": dtype, "bits": scheme.bits, "inputs": inputs, "outputs": outputs}
            if scheme.bits == 4 and outputs % 8:
                continue
            if isinstance(layer, LinearBase):
                yield _variant(operators.quantized_linear, **sizes, is_static=scheme.is_static)
            else:
                yield _variant(operators.quantized_experts, **sizes)


def _recurrent(layer: Recurrent, dtype: torch.dtype) -> Iterator[Variant]:
    channels, _, taps = layer.convolution.weight.shape
    yield _variant(recurrent.convolution, dtype=dtype, channels=channels, taps=taps)
    if isinstance(layer, DeltaNet):
        heads = {"key_heads": layer.num_k_heads, "heads": layer.num_v_heads}
        sizes = {name: count // layer.tp_size for name, count in heads.items()}
        sizes |= {"key_size": layer.head_k_dim, "value_size": layer.head_v_dim}
        states = layer.get_state_dtype()[1]
        yield _variant(recurrent.delta_rule, dtype=dtype, **sizes, state_dtype=states)


def of_model(model: nn.Module, dtype: torch.dtype, vocab_size: int) -> Iterator[Variant]:
    """The model may be on the meta device. Layers that are alike repeat their variants."""
    layer: Any
    for layer in model.modules():
        impl: Any = getattr(layer, "impl", None)
        if isinstance(layer, AscendLatentLayer) and layer.is_fused:
            yield from _latent(dtype, layer.num_heads, layer.expands_prompts)
        elif isinstance(impl, AscendLatentAttention):
            yield from _attention(dtype, heads=impl.num_heads)
        elif isinstance(impl, AscendAttention):
            sizes = {"kv_heads": impl.num_kv_heads, "head_size": impl.head_size}
            sizes |= {} if impl.sinks is None else {"with_sinks": True}
            yield from _attention(dtype, heads=impl.num_heads, **sizes, window=impl.window)
        elif getattr(layer, "causal", True) is False:  # A layer of a DFlash head.
            impl = layer.attn.impl
            sizes = {"kv_heads": impl.num_kv_heads, "head_size": impl.head_size, "causal": False}
            yield from _attention(dtype, heads=impl.num_heads, **sizes, window=impl.window)
        elif isinstance(layer, Recurrent):
            yield from _recurrent(layer, dtype)
        elif isinstance(layer, layers.AscendGemmaRMSNorm):
            yield _variant(operators.norm, dtype=dtype, size=len(layer.weight))
        elif isinstance(layer, layers.AscendRMSNorm):
            yield _variant(operators.norm, dtype=dtype, size=layer.hidden_size)
        elif isinstance(layer, layers.AscendRotaryEmbedding):
            sizes = {"head_size": layer.head_size, "rotary_size": layer.rotary_dim}
            if layers.can_rotate(**sizes):
                yield _variant(operators.rotary, dtype=dtype, **sizes, is_neox=layer.is_neox_style)
        elif isinstance(layer, MoERunner):
            count, hidden_size, size = layer.routed_experts.w2_weight.shape
            more = {"like_gpt_oss": True} if layer.routed_experts.moe_config.has_bias else {}
            yield from _experts(dtype, count, layer.router.top_k, hidden_size, size, **more)
            yield from _router(layer.router, dtype)
        yield from _quantized(layer, dtype)
        for part in layer.children():
            # An activation has no size of its own, but the projection after it has. In a model
            # that vLLM takes from transformers, the activation lies inside a wrapper.
            if isinstance(part, RowParallelLinear) and any(
                isinstance(it, layers.AscendSiluAndMul) for it in layer.modules()
            ):
                size = part.input_size_per_partition
                yield _variant(operators.activation, dtype=dtype, size=size)
    yield _variant(operators.top_k_top_p, vocab_size=vocab_size)


def typical() -> Iterator[Variant]:
    """For a report with no model: each operator, at sizes that common models have."""
    dtype = torch.bfloat16
    yield from _attention(dtype, heads=8, kv_heads=2, head_size=128)
    yield from _attention(torch.float16, heads=4, kv_heads=4, head_size=64)
    yield from _attention(dtype, heads=4, kv_heads=1, head_size=256, window=512)
    yield from _attention(dtype, heads=20)
    yield from _latent(dtype, 20, expands_prompts=True)
    yield from _attention(dtype, heads=8, kv_heads=1, head_size=64, window=128, with_sinks=True)
    yield _variant(recurrent.convolution, dtype=dtype, channels=1024, taps=4)
    heads = {"key_heads": 2, "heads": 4, "key_size": 128, "value_size": 128}
    for states in (torch.float32, torch.bfloat16):
        yield _variant(recurrent.delta_rule, dtype=dtype, **heads, state_dtype=states)
    yield _variant(operators.norm, dtype=dtype, size=4096)
    yield _variant(operators.activation, dtype=dtype, size=12288)
    for is_neox in (True, False):
        yield _variant(
            operators.rotary, dtype=dtype, head_size=128, rotary_size=64, is_neox=is_neox
        )
    yield from _experts(dtype, 32, 8, 2048, 768)
    yield from _experts(dtype, 32, 4, 512, 256, like_gpt_oss=True)
    yield from _router(AscendRouter(8, 128, True, 1, 1), dtype)  # Qwen3's, and then DeepSeek-V3's.
    yield from _router(AscendRouter(8, 256, True, 8, 4, True, "sigmoid", 2.5, torch.ones(1)), dtype)
    sizes = {"dtype": dtype, "inputs": 2048, "outputs": 1536}
    for bits, is_static in (8, True), (8, False), (4, False):
        yield _variant(operators.quantized_linear, **sizes, bits=bits, is_static=is_static)
    for bits in (8, 4):
        yield _variant(operators.quantized_experts, **sizes, bits=bits)
    yield _variant(operators.top_k_top_p, vocab_size=151936)
