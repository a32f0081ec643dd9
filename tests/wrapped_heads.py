"""The heads that vLLM's speculators run, in plain torch, to be saved as their authors save them.

Each is called with the target, [batch, length] tokens and a count. It returns the logits that draft
the last `count` of those tokens, each given the true ones before it. All use the target's tables.
"""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.heads import MASK, Layer, layer_config, linear, rms_norm, save
from tests.models import TINY, TINY_VOCAB

WIDTH, TAPS = TINY["hidden_size"], [0, 1, 2]


@torch.no_grad()
def drafts(head, target, context, count):
    """Each pass settles at least one more."""
    found, before = [0] * count, None
    while found != before:
        before = found
        found = head(target, torch.tensor([context + found]), count)[0].argmax(-1).tolist()
    return found


@torch.no_grad()
def _states(target, tokens):
    """Those at `TAPS`, side by side, and the last."""
    states = target.model(tokens, output_hidden_states=True).hidden_states
    return torch.cat([states[tap] for tap in TAPS], dim=2), states[-1]


class _Chain(nn.Module):
    """A row takes a state and the token after it, and its own state feeds one more row."""

    def forward(self, target, text, count):
        states, logits = self.start(*_states(target, text[:, : -count - 1])), []
        embedded = target.model.embed_tokens(text[:, 1:])
        for _ in range(count):
            new = self.step(embedded[:, : states.shape[1]], states)[:, -1:]
            states = torch.cat([states, new], dim=1)
            logits.append(target.lm_head(self.norm(new)))
        return torch.cat(logits, dim=1)

    def start(self, tapped, last):
        return last


class Eagle(_Chain):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.fc, self.norm = linear(2 * WIDTH, WIDTH), nn.Identity()
        self.layers = nn.ModuleList([Layer(first=False, normed_heads=False)])
        del self.layers[0].input_layernorm

    def step(self, embedded, states):
        hidden = self.fc(torch.cat([embedded, states], dim=2))
        return self.layers[0](hidden, hidden)

    def save(self, folder):
        """Only its weights tell it from a language model, as in the hub's cache."""
        config = layer_config("llama", 1) | {"architectures": ["LlamaForCausalLM"]}
        return save(folder, config, self.state_dict())


class Eagle3(_Chain):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.fc, self.norm = linear(len(TAPS) * WIDTH, WIDTH), rms_norm(WIDTH)
        self.midlayer = Layer(first=True, normed_heads=False)

    def start(self, tapped, last):
        return self.fc(tapped)

    def step(self, embedded, states):
        layer = self.midlayer
        inputs = [layer.input_layernorm(embedded), layer.hidden_norm(states)]
        return layer(torch.cat(inputs, dim=2), states)

    def save(self, folder):
        config = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": TINY_VOCAB}
        config["eagle_aux_hidden_state_layer_ids"] = TAPS
        return save(folder, layer_config("llama", 1) | config, self.state_dict())


class _MtpModule(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.enorm, self.hnorm = rms_norm(WIDTH), rms_norm(WIDTH)
        self.enorm.eps = self.hnorm.eps = target.config.rms_norm_eps
        self.eh_proj = linear(2 * WIDTH, WIDTH)
        # A model of one layer like the target's last, whose final norm is the module's.
        self.body = copy.deepcopy(target.model).requires_grad_()
        self.body.layers = self.body.layers[-1:]

    def forward(self, embedded, states):
        # vLLM blanks the first row's token.
        embedded = torch.cat([0 * embedded[:, :1], embedded[:, 1:]], dim=1)
        inputs = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=2))
        return self.body(inputs_embeds=inputs, use_cache=False)[0]


class Mtp(_Chain):
    """As in DeepSeek-V3 and GLM-4.5: further layers in the target's own checkpoint."""

    def __init__(self, target, num_modules=1):
        super().__init__()
        torch.manual_seed(1)
        self.stages = nn.ModuleList(_MtpModule(target) for _ in range(num_modules))
        self.norm = nn.Identity()

    def step(self, embedded, states):
        return self.stages[0](embedded, states)

    def forward(self, target, text, count):
        if len(self.stages) == 1:
            return super().forward(target, text, count)
        # Each module takes every row of the one before it, with tokens one further on.
        (_, states), logits = _states(target, text[:, : -count - 1]), []
        embedded = target.model.embed_tokens(text[:, 1:])
        for index, stage in enumerate(self.stages[:count]):
            states = stage(embedded[:, index:][:, : states.shape[1]], states)
            logits.append(target.lm_head(states[:, -1]))
        return torch.stack(logits, dim=1)

    def add_to(self, folder, target):
        """Saves the target with it, and returns the name by which a config asks for it."""
        whole, depth = copy.deepcopy(target), target.config.num_hidden_layers
        whole.model.layers.extend(stage.body.layers[0] for stage in self.stages)
        whole.save_pretrained(folder)  # This splits the experts' weights as published.
        weights = load_file(Path(folder, "model.safetensors"))
        for index, stage in enumerate(self.stages, depth):
            parts = {name: getattr(stage, name) for name in ("enorm", "hnorm", "eh_proj")}
            parts |= {"shared_head.norm": stage.body.norm, "shared_head.head": target.lm_head}
            parts["embed_tokens"] = target.model.embed_tokens
            for name, part in parts.items():
                weights[f"model.layers.{index}.{name}.weight"] = part.weight.detach().clone()
        save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        config = Path(folder, "config.json")
        count = {"num_nextn_predict_layers": len(self.stages)}
        config.write_text(json.dumps(json.loads(config.read_text()) | count))
        return "mtp"


class DFlash(nn.Module):
    def __init__(self, block_size):
        super().__init__()
        torch.manual_seed(1)
        self.block_size = block_size
        self.fc, self.hidden_norm = linear(2 * WIDTH, WIDTH), rms_norm(WIDTH)
        self.layers = nn.ModuleList(Layer(first=False, normed_heads=True) for _ in range(3))
        self.norm = rms_norm(WIDTH)

    def forward(self, target, text, count):
        tapped, _ = _states(target, text[:, : -count - 1])
        context, size = self.hidden_norm(self.fc(tapped[..., WIDTH:])), self.block_size
        block = torch.full((len(text), size), MASK)
        block[:, 0] = text[:, -count - 1]
        hidden = target.model.embed_tokens(block)
        for layer in self.layers:  # Only the block's rows are kept.
            inputs = torch.cat([context, layer.input_layernorm(hidden)], dim=1)
            hidden = layer(inputs, torch.cat([context, hidden], dim=1), is_causal=False)[:, -size:]
        return target.lm_head(self.norm(hidden[:, 1 : 1 + count]))

    def save(self, folder, kind):
        """What DFlash 2 and DSpark add to it is untrained, and so is kept small."""
        weights, rank, size = self.state_dict(), 8, self.block_size
        own = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in TAPS[1:]]}
        config = {"architectures": ["DFlashDraftModel"], "dflash_config": own, "block_size": size}
        more = {}
        if kind == "dflash2":
            config["architectures"] = ["DFlash2DraftModel"]
            own |= {"conv_kernel_size": 2, "conv_group_size": 8}
            own |= {"selector_rank": rank, "selector_top_k": 4}
            more["candidate_selector.hidden_projection.weight"] = rank, WIDTH
            for name in ("predecessor", "successor"):
                more[f"candidate_selector.{name}_codebook"] = TINY_VOCAB, rank
            for name in (f"layers.{i}.{it}_conv" for i in range(3) for it in ("attention", "mlp")):
                weights[f"{name}.base_kernel"] = torch.tensor([[1.0], [0.0]]).repeat(2, 1, WIDTH)
                more[f"{name}.kernel_projection.weight"] = 4 * WIDTH // 8, WIDTH
        elif kind == "dspark":
            config = {"architectures": ["Qwen3DSparkModel"], "block_size": size, **own}
            config |= {"markov_rank": rank, "sample_from_anchor": False}
            more = {f"markov_head.markov_w{i}.weight": (TINY_VOCAB, rank) for i in (1, 2)}
        weights |= {name: 0.002 * torch.randn(shape) for name, shape in more.items()}
        return save(folder, layer_config("qwen3", len(self.layers)) | config, weights)
