"""Tiny models of the families in docs/reference/models.md, saved as each is published."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors as unpack

from tests.e2e.oracle import load
from tests.models import DEEPSEEK, TINY, make_tiny

DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
M_ROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"rope_parameters": M_ROPE, "mamba_ssm_dtype": "float32"}
QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_EYES |= {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 16}
EYES = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
EYES |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
LFM2 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "hidden_size": 192,
    "conv_dim": 192,
    "block_dim": 192,
    "head_dim": 32,
    "conv_bias": True,
    "block_auto_adjust_ff_dim": False,
    "block_multiple_of": 8,
    "tie_word_embeddings": True,
}
# Its weights are large enough for the activation to reach its limits.
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20}
GPT_OSS |= {"hidden_size": 96, "intermediate_size": 96, "max_position_embeddings": 131072}
# Those large weights also magnify the rounding of inputs, so this is twice the usual tolerance.
MXFP4_ERROR = 0.06
GEMMA3 = {"sliding_window": 20, "query_pre_attn_scalar": 24}
GEMMA3 |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# Wider heads in its full layers, layers that share a cache, and embeddings for each layer.
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"sliding_window": 20, "head_dim": 32, "global_head_dim": 64, "num_kv_shared_layers": 2}
GEMMA4 |= {"vocab_size_per_layer_input": TINY["vocab_size"], "hidden_size_per_layer_input": 16}
GEMMA4 |= {"final_logit_softcapping": 30.0, "tie_word_embeddings": True}
# The larger sizes have none of the last two, and their full layers' keys serve as values too.
GEMMA4_EXPERTS = GEMMA4 | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 32}
# The text model's type and config, and for a multimodal one, the type of the whole and its eyes.
FAMILIES = {
    "Qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}, "qwen3_5", QWEN_EYES),
    "Qwen3.5 with experts": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS, "qwen3_5_moe", QWEN_EYES),
    "Qwen3-Next": ("qwen3_next", DELTA_NET | EXPERTS),
    "LFM2": ("lfm2", LFM2),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "Gemma 3": ("gemma3_text", GEMMA3 | {"tie_word_embeddings": True}, "gemma3", EYES),
    "Gemma 4": ("gemma4_text", GEMMA4, "gemma4", EYES | {"num_key_value_heads": 2, "head_dim": 8}),
    "Gemma 4 with experts": ("gemma4_text", GEMMA4_EXPERTS),
    "Mistral 3": ("mistral", {"sliding_window": None}, "mistral3", EYES),
}
HYBRIDS = list(FAMILIES)[:4]
ON_ASCEND = [it for it in FAMILIES if not it.startswith("Gemma 4")]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Ordinary decoders that take other paths through a backend.
DECODERS = {
    "GPT-2, with layer norms": ("gpt2", {"n_inner": 136, "head_dim": 12}),
    "Llama, with biases and a scaled rotary table": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "Qwen2, which vLLM runs through transformers": ("qwen2", {}),
    "Qwen3, with normed heads": ("qwen3", {"tie_word_embeddings": True}),
    "Mistral, with a sliding window": ("mistral", {"sliding_window": 20}),
    "Granite MoE": (
        "granitemoe",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 12},
    ),
    "Qwen3 with experts": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
        | {"norm_topk_prob": True},
    ),
    "DeepSeek-V2, with latent attention": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    ),
    "Gemma 2, with mixed layers and capped scores": (
        "gemma2",
        {"sliding_window": 20, "attn_logit_softcapping": 1.0, "tie_word_embeddings": True},
    ),
}
DECODERS_ON_ASCEND = [it for it in DECODERS if it.startswith(("Qwen", "Granite", "GPT"))]


def make(folder, family, noise=0.0, **changes):
    """Returns the checkpoint, its text model for transformers, and its engine's arguments."""
    model_type, config, *multimodal = FAMILIES[family]
    text = make_tiny(Path(folder, "text"), model_type, noise, **config | changes)
    if not multimodal:
        return text, text, {}
    whole_type, eyes = multimodal
    text_config = AutoConfig.from_pretrained(text)
    settings = {"text_config": text_config.to_dict(), "vision_config": eyes}
    settings["tie_word_embeddings"] = text_config.tie_word_embeddings
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(whole_type, **settings))
    whole.model.language_model.load_state_dict(load(text).model.state_dict())
    whole.lm_head.load_state_dict(load(text).lm_head.state_dict())
    whole.save_pretrained(path := Path(folder, "whole"))
    return str(path), text, {"language_model_only": True}


def add_mtp(folder):
    """Gives a Qwen3.5 or a Qwen3-Next an untrained head, whose layer is a copy of its last."""
    weights, width = load_file(file := Path(folder, "model.safetensors")), TINY["hidden_size"]
    for name, weight in list(weights.items()):
        if (part := name.partition("layers.3.")[2]) and "visual" not in name:
            weights[f"mtp.layers.0.{part}"] = weight.clone()
    torch.manual_seed(0)
    weights["mtp.fc.weight"] = torch.randn(width, 2 * width) / 10
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = torch.randn(width) / 10
    save_file(weights, file, {"format": "pt"})
    config = json.loads((file := Path(folder, "config.json")).read_text())
    if "text_config" in config:  # Qwen3-Next's does not mention its head.
        config["text_config"]["mtp_num_hidden_layers"] = 1
    file.write_text(json.dumps(config))
    return "mtp"


def in_mxfp4(folder, floats):
    """Rounds the experts of the gpt-oss at `floats`, and saves it in `folder` as published."""
    weights = load_file(file := Path(floats, "model.safetensors"))
    packed, sizes = dict(weights), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [it for it in weights if it.endswith("_proj")]:
        blocks = packed.pop(name).mT.unflatten(2, (-1, 32))
        exponents = blocks.abs().amax(3, keepdim=True).log2().floor() - 2
        scaled = blocks / 2**exponents
        codes = ((scaled.abs()[..., None] - sizes).abs().argmin(4) + 8 * (scaled < 0)).byte()
        packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
        packed[f"{name}_scales"] = (exponents[..., 0] + 127).byte().contiguous()
        # transformers' own reading of the format is the reference.
        weights[name] = unpack(packed[f"{name}_blocks"], packed[f"{name}_scales"]).float()
        assert (weights[name].mT - blocks.flatten(2)).abs().max() < blocks.abs().max() / 3
    save_file(weights, file, {"format": "pt"})
    save_file(packed, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(floats, "config.json").read_text())
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)
