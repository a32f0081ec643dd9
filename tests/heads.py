"""P-EAGLE, PARD-2 and the MLP speculator in plain torch, from their authors' descriptions.

Their `state_dict` has the names of a published checkpoint.
"""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from tests.models import TINY, TINY_VOCAB

MASK = 7


def save(folder, config, weights):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: weight.detach().clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rms_norm(size):
    norm = nn.RMSNorm(size, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.1)
    return norm


def _rotate(x):
    length, size = x.shape[-2:]
    angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


class Layer(nn.Module):
    def __init__(self, first, normed_heads):
        super().__init__()
        width, inner, size = TINY["hidden_size"], TINY["intermediate_size"], TINY["head_dim"]
        queries, keys = size * TINY["num_attention_heads"], size * TINY["num_key_value_heads"]
        inputs = 2 * width if first else width
        self.input_layernorm, self.post_attention_layernorm = rms_norm(width), rms_norm(width)
        self.hidden_norm = rms_norm(width) if first else None
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": linear(inputs, queries),
                "k_proj": linear(inputs, keys),
                "v_proj": linear(inputs, keys),
                "o_proj": linear(queries, width),
                "q_norm": rms_norm(size) if normed_heads else nn.Identity(),
                "k_norm": rms_norm(size) if normed_heads else nn.Identity(),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": linear(width, inner),
                "up_proj": linear(width, inner),
                "down_proj": linear(inner, width),
            }
        )

    def forward(self, x, residual, is_causal=True):
        attention, mlp = self.self_attn, self.mlp
        q, k, v = (
            attention[f"{name}_proj"](x).unflatten(2, (-1, TINY["head_dim"])).transpose(1, 2)
            for name in "qkv"
        )
        q, k = _rotate(attention.q_norm(q)), _rotate(attention.k_norm(k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
        hidden = residual + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(hidden)
        return hidden + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def layer_config(model_type, num_layers):
    return TINY | {
        "model_type": model_type,
        "num_hidden_layers": num_layers,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }


class PEagle(nn.Module):
    def __init__(self, num_layers=1, model_type="llama", taps=None, draft_vocab=None, **flags):
        super().__init__()
        torch.manual_seed(1)
        self.model_type, self.taps, self.flags = model_type, taps or [0, 1, 2], flags
        if taps:
            flags["eagle_aux_hidden_state_layer_ids"] = taps
        width = TINY["hidden_size"]
        features = width * len(self.taps)
        self.embed_tokens = nn.Embedding(TINY_VOCAB, width)
        self.mask_hidden = nn.Parameter(torch.randn(1, 1, features))
        self.input_norm = rms_norm(features) if flags.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            rms_norm(width) if flags.get("fc_norm") else nn.Identity() for _ in self.taps
        )
        self.fc = linear(features, width)
        self.layers = nn.ModuleList(Layer(i == 0, model_type == "qwen3") for i in range(num_layers))
        self.norm, self.lm_head = rms_norm(width), linear(width, draft_vocab or TINY_VOCAB)
        if not flags.pop("own_head", True):
            del self.lm_head
        self.vocabulary = torch.randperm(TINY_VOCAB)[:draft_vocab].sort().values
        for layer in self.layers:  # So that what is attended to changes the drafts.
            for name in ("q_proj", "k_proj", "o_proj"):
                layer.self_attn[name].weight.data *= 3

    def forward(self, target, context, count):
        """The logits of every row, for [batch, length] tokens. The last `count` rows draft."""
        with torch.no_grad():
            states = target(context[:, :-1], output_hidden_states=True).hidden_states
        masks = self.mask_hidden.expand(len(context), count - 1, -1)
        features = torch.cat([torch.cat([states[tap] for tap in self.taps], dim=2), masks], dim=1)
        parts = self.input_norm(features).chunk(len(self.taps), dim=2)
        hidden = self.fc(torch.cat([n(x) for n, x in zip(self.fc_norm, parts, strict=True)], dim=2))
        embedded = self.embed_tokens(F.pad(context[:, 1:], (0, count - 1), value=MASK))

        first, *rest = self.layers
        normed = first.hidden_norm(hidden)
        residual = normed if self.flags.get("norm_before_residual") else hidden
        hidden = first(torch.cat([first.input_layernorm(embedded), normed], dim=2), residual)
        for layer in rest:
            hidden = layer(layer.input_layernorm(hidden), hidden)
        return (getattr(self, "lm_head", None) or target.lm_head)(self.norm(hidden))

    @torch.no_grad()
    def drafts(self, target, context, count):
        logits = self(target, torch.tensor([context]), count)[0, -count:]
        return self.vocabulary[logits.argmax(-1)].tolist()

    def checkpoint(self, speculators=False):
        """Its config and weights, in the speculators library's format or in the flat one."""
        layers = layer_config(self.model_type, len(self.layers))
        config, weights = (
            {"draft_vocab_size": len(self.vocabulary), **self.flags},
            self.state_dict(),
        )
        if len(self.vocabulary) < TINY_VOCAB:
            weights["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
            weights["t2d"] = torch.isin(torch.arange(TINY_VOCAB), self.vocabulary)
        if speculators:
            return config | {
                "architectures": ["PEagleDraftModel"],
                "speculators_model_type": "peagle",
                "mask_token_id": MASK,
                "transformer_layer_config": layers,
                "speculators_config": {
                    "algorithm": "peagle",
                    "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                    "verifier": {"name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
                },
            }, weights
        if len(self.layers) == 1:
            weights = {name.replace("layers.0.", "midlayer."): w for name, w in weights.items()}
        flat = {"architectures": ["LlamaForCausalLM"], "ptd_token_id": MASK}
        return layers | config | flat, weights


class Pard2:
    """The projection that turns a PARD model into PARD-2."""

    def __init__(self, layers=(-1, 0, -3), bias=True, scale=0.3):
        torch.manual_seed(1)
        self.layers, self.scale, width = layers, scale, TINY["hidden_size"]
        self.projection = nn.Linear(len(layers) * width, width, bias)
        self.config = {
            "spd_type": "pard2",
            "pard_token": MASK,
            "pard2_scale": scale,
            "pard2_target_layers": list(layers),
            "pard2_target_dim": len(layers) * width,
            "pard2_proj_bias": bias,
        }

    @torch.no_grad()
    def drafts(self, model, target, context, count):
        states = target(torch.tensor([context]), output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][0] for layer in self.layers], dim=1)
        before = F.pad(features[:-1], (0, 0, 1, 0))
        before = torch.cat([before, before[-1:].expand(count - 1, -1)])
        embedded = model.get_input_embeddings()(torch.tensor(context + [MASK] * (count - 1)))
        inputs = embedded + self.scale * self.projection(before)
        return model(inputs_embeds=inputs[None]).logits[0, -count:].argmax(-1).tolist()

    def add_to(self, folder):
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | self.config))
        weights = {f"target_proj.{name}": it for name, it in self.projection.state_dict().items()}
        torch.save(weights, Path(folder, "warp_model.bin"))
        return str(folder)


class Mlp:
    def __init__(self, inner_dim=0, n_predict=5, tie_weights=False, scale_input=False):
        torch.manual_seed(1)
        width = TINY["hidden_size"]
        self.inner = inner = inner_dim or width
        self.config = {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "vocab_size": TINY_VOCAB,
            "emb_dim": width,
            "inner_dim": inner_dim,
            "n_predict": n_predict,
            "n_candidates": 5,
            "top_k_tokens_per_head": [2] * n_predict,
            "tie_weights": tie_weights,
            "scale_input": scale_input,
        }
        self.stages = [
            {
                "emb.{}.weight": torch.randn(TINY_VOCAB, inner) / inner**0.5,
                "proj.{}.weight": torch.randn(inner, inner if i else width) / inner**0.5,
                "ln.{}.weight": 1 + 0.2 * torch.randn(inner),
                "ln.{}.bias": 0.2 * torch.randn(inner),
                "head.{}.weight": torch.randn(TINY_VOCAB, inner),
            }
            for i in range(n_predict)
        ]
        if tie_weights:
            later = self.stages[0] | {"proj.{}.weight": self.stages[1]["proj.{}.weight"]}
            self.stages[1:] = [later] * (n_predict - 1)

    def parameters(self):
        return [weight.requires_grad_() for stage in self.stages for weight in stage.values()]

    def stage(self, index, state, tokens):
        """The next state and its logits, for a batch."""

        def rms(x):
            return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

        if index == 0 and self.config["scale_input"]:
            state = rms(state) / math.sqrt(2)
        a = 0.5 ** (0.5 / len(self.stages))
        b = math.sqrt((1 - a * a) * self.inner / 2)
        emb, proj, scale, bias, head = self.stages[index].values()
        state = F.gelu(scale * rms(state @ proj.T + b / a * emb[tokens]) + bias)
        return state, state @ head.T

    @torch.no_grad()
    def drafts(self, target, context, count):
        state, tokens = target.model(torch.tensor([context[:-1]]))[0][0, -1], context[-1:]
        for index in range(count):
            state, logits = self.stage(index, state, tokens[-1])
            tokens.append(int(logits.argmax()))
        return tokens[1:]

    def checkpoint(self, prefix=""):
        """As safetensors requires, a weight that stages share is stored once."""
        named = {}
        for i, stage in enumerate(self.stages):
            for name, weight in stage.items():
                named.setdefault(id(weight), (prefix + name.format(i), weight))
        return self.config, dict(named.values())
