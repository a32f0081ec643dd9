"""P-EAGLE: an EAGLE-3 head that drafts from masks, all in one pass."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .. import head_settings, kinds
from ..head_settings import AUX_LAYERS
from .base import MODELS, Format, Shapes, check_hidden_size, check_layers_read, head_kind

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import SpeculativeConfig, VllmConfig

    from ..options import Options

MASK_KEYS = ("ptd_token_id", "mask_token_id", "pard_token")


class PEagle(Format):
    name = "P-EAGLE"
    kind = kinds.PARALLEL_HEAD

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        # SpecForge does not store the mask token that it trained with.
        key = next((key for key in MASK_KEYS if hasattr(hf_config, key)), "mask_token_id")
        self.mask_token_id = self._mask_token(key, getattr(hf_config, key, None))
        self.settings = (getattr(hf_config, "eagle_config", None) or {}) | hf_config.to_dict()
        self.target_size = self.settings.get("target_hidden_size") or hf_config.hidden_size
        self.is_qwen3 = "Qwen3ForCausalLM" in "".join(hf_config.architectures or ())

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        if "PEagleDraftModel" in (hf_config.architectures or ()):
            return True
        if not any(hasattr(hf_config, key) for key in MASK_KEYS):
            return False
        if head := head_kind(hf_config):
            return head.name == "EAGLE-3"
        return hasattr(hf_config, "ptd_token_id") or hasattr(hf_config, "draft_vocab_size")

    @classmethod
    def register(cls) -> None:
        from vllm import ModelRegistry
        from vllm.transformers_utils.configs.speculators import algos

        @algos.register_speculator("peagle")
        def flatten(config_dict: dict[str, Any], pre_trained_config: dict[str, Any]) -> None:
            algos.update_eagle3({"norm_before_residual": False} | config_dict, pre_trained_config)
            key = next((key for key in MASK_KEYS if key in config_dict), "mask_token_id")
            pre_trained_config[key] = config_dict.get(key)

        for name in ("PEagleLlamaForCausalLM", "PEagleQwen3ForCausalLM"):
            ModelRegistry.register_model(name, f"{MODELS}.p_eagle:{name}")

    def adapt_config(self) -> None:
        self.config.architectures = [f"PEagle{'Qwen3' if self.is_qwen3 else 'Llama'}ForCausalLM"]
        self.config.target_hidden_size = self.target_size
        head_settings.translate(self.config)
        if layer_ids := getattr(self.config, AUX_LAYERS, None):
            self.config.num_aux_hidden_states = len(layer_ids)

    def fit_to(self, spec: SpeculativeConfig, options: Options) -> None:
        check_hidden_size(self.name, self.target_size, spec.target_model_config)
        depth = spec.target_model_config.get_total_num_hidden_layers()
        layer_ids = self.settings.get(AUX_LAYERS) or [2, depth // 2, depth - 3]  # vLLM's default
        check_layers_read(self.name, layer_ids, spec.target_model_config)

    def weight_name(self, stored_name: str) -> str:
        return stored_name.replace("midlayer.", "layers.0.")

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        config, setting = self.config, self.settings.get
        width, inner, vocab = config.hidden_size, config.intermediate_size, config.vocab_size
        head_size = setting("head_dim") or width // config.num_attention_heads
        queries = head_size * config.num_attention_heads
        keys = head_size * (setting("num_key_value_heads") or config.num_attention_heads)
        num_features, draft_vocab = setting("num_aux_hidden_states", 3), setting("draft_vocab_size")
        features = num_features * self.target_size

        weights: Shapes = {"embed_tokens": (vocab, width), "norm": (width,)}
        others: Shapes = {"mask_hidden": (width,)}
        if setting("use_aux_hidden_state", True):
            weights["fc"], others["mask_hidden"] = (width, features), (features,)
        if setting("norm_before_fc"):
            weights["input_norm"] = (features,)
        if setting("fc_norm"):
            weights |= {f"fc_norm.{i}": (self.target_size,) for i in range(num_features)}
        if draft_vocab not in (None, vocab):
            others["d2t"] = (draft_vocab,)
        if "d2t" in others or "lm_head.weight" in found:  # Otherwise it shares the target's.
            weights["lm_head"] = (draft_vocab or vocab, width)
        weights["layers.0.hidden_norm"] = (width,)
        for i in range(config.num_hidden_layers):
            inputs = 2 * width if i == 0 else width
            layer: Shapes = {
                "input_layernorm": (width,),
                "self_attn.q_proj": (queries, inputs),
                "self_attn.k_proj": (keys, inputs),
                "self_attn.v_proj": (keys, inputs),
                "self_attn.o_proj": (width, queries),
                "post_attention_layernorm": (width,),
                "mlp.gate_proj": (inner, width),
                "mlp.up_proj": (inner, width),
                "mlp.down_proj": (width, inner),
            }
            if self.is_qwen3:
                layer |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
            weights |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
        return others | {f"{name}.weight": shape for name, shape in weights.items()}

    def load_head(self, vllm_config: VllmConfig, target: nn.Module) -> nn.Module:
        from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

        return load_eagle_model(target, vllm_config)
