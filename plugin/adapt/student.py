"""The small model with what it learns: a low-rank update, and the rows of new tokens."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from .examples import Example
from .rows import NO_LABEL, Rows, lay_out
from .translation import AddedRow

# Of the LoRA update. A higher one can learn more, but needs longer and makes a larger delta.
RANK = 16
# How much of a mask's label is the prediction of the real row at its position. That row has seen
# the text that the mask has not, and a whole distribution teaches more than one token does.
SOFT_SHARE = 0.5
# The attention bias of a hidden token. It stays finite under bfloat16 autocast.
HIDDEN = torch.finfo(torch.bfloat16).min
# On an accelerator, examples share a pass until it has so many rows. More take more memory.
ROWS_A_PASS = 4096


class Student(nn.Module):
    def __init__(
        self, draft: str, mask_token: int | None, num_drafts: int, added: Sequence[AddedRow] = ()
    ) -> None:
        """mask_token: None for a sequential drafter. added: they follow its last row."""
        super().__init__()
        base = AutoModelForCausalLM.from_pretrained(draft, dtype=torch.float32)
        self.mask_token, self.num_drafts, self.added = mask_token, num_drafts, added
        table = base.get_input_embeddings().weight
        self.num_old_rows, mean = len(table), table.mean(0)
        if added:
            base.resize_token_embeddings(self.num_old_rows + len(added), mean_resizing=False)
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        self.model: Any = get_peft_model(base, config)
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        # Training the tables themselves would need gradients as large as they are. So each learned
        # row is copied in, and a hook adds a zero that sends it the gradient.
        if mask_token is not None:
            self.mask = nn.Parameter(mean)
        if added:
            self.rows = self.head_rows = self._first_rows(embedding.weight)
            if head.weight is not embedding.weight:
                self.head_rows = self._first_rows(head.weight)
            head.register_forward_hook(self._let_outputs_learn)
        embedding.register_forward_hook(self._let_inputs_learn)
        self.eval()  # No dropout.

    def _first_rows(self, table: Tensor) -> nn.Parameter:
        return nn.Parameter(torch.stack([table[list(row.pieces)].mean(0) for row in self.added]))

    def _let_inputs_learn(self, _: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        if self.mask_token is not None:
            embedded = embedded + (inputs[0] == self.mask_token)[..., None] * _zero(self.mask)
        if self.added:
            places = (inputs[0] - self.num_old_rows + 1).clamp(min=0)
            embedded = embedded + F.embedding(places, F.pad(_zero(self.rows), (0, 0, 1, 0)))
        return embedded

    def _let_outputs_learn(self, _: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return logits + F.pad(F.linear(inputs[0], _zero(self.head_rows)), (self.num_old_rows, 0))

    def _copy_rows_in(self) -> None:
        table = self.model.get_input_embeddings().weight.data
        if self.mask_token is not None:
            table[self.mask_token] = self.mask.data
        if self.added:
            table[self.num_old_rows :] = self.rows.data
            self.model.get_output_embeddings().weight.data[self.num_old_rows :] = (
                self.head_rows.data
            )

    def learned(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def typical_weight(self) -> float:
        adapted = [layer for layer in self.modules() if isinstance(layer, LoraLayer)]
        return float(torch.stack([layer.weight.std() for layer in adapted]).median())

    def passes(
        self, examples: Sequence[Example], rngs: Sequence[random.Random | None]
    ) -> Iterator[list[tuple[Tensor, Rows]]]:
        """For each pass: each example's logits and rows, from its prompt's last token on."""
        depth = 1 if self.mask_token is None else self.num_drafts
        most = 0 if self.model.device.type == "cpu" else ROWS_A_PASS  # Padding slows a CPU.
        batch: list[tuple[Rows, int]] = []
        for example, rng in zip(examples, rngs, strict=True):
            new = lay_out(example, depth, self.mask_token or 0, rng), len(example.prompt) - 1
            if batch and (len(batch) + 1) * max(len(it.tokens) for it, _ in [*batch, new]) > most:
                yield self.run(batch)
                batch = []
            batch.append(new)
        yield self.run(batch)

    def run(self, batch: Sequence[tuple[Rows, int]]) -> list[tuple[Tensor, Rows]]:
        """batch: each example's rows, and the first that is wanted. Padding goes before them."""
        size, device = max(len(rows.tokens) for rows, _ in batch), self.model.device
        tokens, positions = torch.zeros(2, len(batch), size, dtype=torch.int64, device=device)
        bias = torch.full((len(batch), 1, size, size), HIDDEN, device=device)
        bias.diagonal(dim1=2, dim2=3).zero_()
        wanted = []
        for index, (rows, first) in enumerate(batch):
            rows, start = Rows(*(field.to(device) for field in rows)), size - len(rows.tokens)
            tokens[index, start:], positions[index, start:] = rows.tokens, rows.positions
            bias[index, 0, start:, start:] = torch.where(rows.visible(), 0.0, HIDDEN)
            wanted.append(Rows(*(field[first:] for field in rows)))
        self._copy_rows_in()
        output = self.model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=bias,
            logits_to_keep=max(len(rows.tokens) for rows in wanted),
            use_cache=False,
        )
        return [
            (logits[-len(rows.tokens) :].float(), rows)
            for logits, rows in zip(output.logits, wanted, strict=True)
        ]

    @torch.no_grad()
    def acceptance(self, examples: list[Example]) -> list[float]:
        """The share of steps that accept each draft, if the target gives these answers."""
        accepted, num_steps = [0] * self.num_drafts, 0
        results = (it for one in self.passes(examples, [None] * len(examples)) for it in one)
        for example, (logits, rows) in zip(examples, results, strict=True):
            places = torch.stack([rows.positions, rows.depths], 1)
            right = set(map(tuple, places[logits.argmax(-1) == rows.labels].tolist()))
            anchor, has_masks = len(example.prompt), self.mask_token is not None
            while anchor < len(example.prompt) + len(example.answer) - 1:
                depth = 0
                while depth < self.num_drafts and (anchor + depth, depth * has_masks) in right:
                    accepted[depth] += 1
                    depth += 1
                anchor, num_steps = anchor + depth + 1, num_steps + 1
        return [count / num_steps for count in accepted]


def loss(logits: Tensor, rows: Rows) -> Tensor:
    """Summed over an answer's rows."""
    if not rows.depths.any():  # Without masks it comes to this, which is quicker.
        return F.cross_entropy(logits, rows.labels, ignore_index=NO_LABEL, reduction="sum")
    log_probs = logits.log_softmax(-1)
    with torch.no_grad():
        soft = SOFT_SHARE * (rows.depths > 0)
        wanted = log_probs[rows.positions - rows.positions[0]].exp_().mul_(soft[:, None])
        hard = (1 - soft) * (rows.labels != NO_LABEL)
        wanted.scatter_add_(1, rows.labels[:, None].clamp(min=0), hard[:, None])
    return -(wanted * log_probs).sum()


def _zero(learned: Tensor) -> Tensor:
    return learned - learned.detach()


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
