"""The small model with what it learns: a low-rank update, and the mask token's embedding."""

import random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from .examples import Example
from .rows import Rows, lay_out

# Of the LoRA update. A higher one can learn more, but needs longer and makes a larger delta.
RANK = 16
# How much of a mask's label is the prediction of the real row at its position. That row has seen
# the text that the mask has not, and a whole distribution teaches more than one token does.
SOFT_SHARE = 0.5
# The attention bias of a hidden token. It stays finite under bfloat16 autocast.
HIDDEN = torch.finfo(torch.bfloat16).min


class Student(nn.Module):
    def __init__(self, draft: str, mask_token: int, num_drafts: int) -> None:
        super().__init__()
        base = AutoModelForCausalLM.from_pretrained(draft, dtype=torch.float32)
        self.mask_token, self.num_drafts = mask_token, num_drafts
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        self.model: Any = get_peft_model(base, config)
        embedding = base.get_input_embeddings()
        self.mask = nn.Parameter(embedding.weight.mean(0))
        embedding.register_forward_hook(self._let_mask_learn)
        self.eval()  # No dropout.

    def _let_mask_learn(self, _: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        """Adds zero, so that the mask's rows send their gradient to `self.mask`.

        Training the embedding table itself would need a gradient as large as the table.
        """
        return embedded + (inputs[0] == self.mask_token)[..., None] * (
            self.mask - self.mask.detach()
        )

    def learned(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def typical_weight(self) -> float:
        adapted = [layer for layer in self.modules() if isinstance(layer, LoraLayer)]
        return float(torch.stack([layer.weight.std() for layer in adapted]).median())

    def _logits(self, example: Example, rng: random.Random | None) -> tuple[Tensor, Rows]:
        """Returns the logits and rows from the prompt's last token on."""
        rows = lay_out(example, self.num_drafts, self.mask_token, rng)
        rows = Rows(*(field.to(self.mask.device) for field in rows))
        self.model.get_input_embeddings().weight.data[self.mask_token] = self.mask.data
        bias = torch.where(rows.visible(), 0.0, HIDDEN)
        first = len(example.prompt) - 1
        output = self.model(
            input_ids=rows.tokens[None],
            position_ids=rows.positions[None],
            attention_mask=bias[None, None],
            logits_to_keep=len(rows.tokens) - first,
            use_cache=False,
        )
        logits = output.logits.squeeze(0)[first - len(rows.tokens) :].float()
        return logits, Rows(*(field[first:] for field in rows))

    def forward(self, example: Example, rng: random.Random) -> Tensor:
        """The loss, summed over the answer's rows."""
        logits, rows = self._logits(example, rng)
        log_probs = logits.log_softmax(-1)
        with torch.no_grad():
            soft = SOFT_SHARE * (rows.depths > 0)
            real = log_probs[: len(example.answer)].exp()
            wanted = real[rows.positions - rows.positions[0]].mul_(soft[:, None])
            wanted.scatter_add_(1, rows.labels[:, None], 1 - soft[:, None])
        return -torch.dot(wanted.flatten(), log_probs.flatten())

    @torch.no_grad()
    def acceptance(self, examples: list[Example]) -> list[float]:
        """The share of steps that accept each draft, if the target gives these answers."""
        accepted, num_steps = [0] * self.num_drafts, 0
        for example in examples:
            logits, rows = self._logits(example, None)
            places = torch.stack([rows.positions - rows.depths, rows.depths], 1)
            right = set(map(tuple, places[logits.argmax(-1) == rows.labels].tolist()))
            anchor = len(example.prompt)
            while anchor < len(example.prompt) + len(example.answer) - 1:
                depth = 0
                while (anchor, depth) in right:
                    accepted[depth] += 1
                    depth += 1
                anchor, num_steps = anchor + depth + 1, num_steps + 1
        return [count / num_steps for count in accepted]


@torch.no_grad()
def heeds_attention_mask(model: Any) -> bool:
    """Whether a token that the mask hides has no effect. Training packs many passes into one."""
    only_itself = torch.where(torch.eye(2, dtype=torch.bool), 0.0, HIDDEN)[None, None]
    inputs = {"attention_mask": only_itself, "position_ids": torch.arange(2)[None]}
    try:
        one, other = (
            model(torch.tensor([[first, 3]]), use_cache=False, **inputs).logits[0, 1]
            for first in (1, 2)
        )
    except (RuntimeError, ValueError):  # It takes only a padding mask.
        return False
    return torch.allclose(one, other, atol=1e-3)
