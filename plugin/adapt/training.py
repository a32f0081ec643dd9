"""The training loop. Its schedule follows the clock, so that it ends when the budget does."""

import random
import time
from pathlib import Path

import torch
from accelerate import Accelerator

from .examples import Example
from .progress import Progress
from .student import Student

# As a share of a typical weight, whose size differs tenfold between families of models.
LEARNING_RATE = 0.01
WARM_UP = 0.02
EXAMPLES_A_STEP = 2
# More would only learn a small file by heart.
MAX_EPOCHS = 8


def train(student: Student, examples: list[Example], budget: float, saved: Path) -> None:
    """Trains for `budget` seconds, counting those of the run that `saved` was left by."""
    accelerator = Accelerator(mixed_precision="bf16" if _has_bf16_gpu() else "no")
    learned = student.learned()
    optimizer = torch.optim.AdamW(learned.values(), betas=(0.9, 0.98), weight_decay=0)
    peak, seen, spent = LEARNING_RATE * student.typical_weight(), 0, 0.0
    if saved.exists():
        state = torch.load(saved, map_location=accelerator.device)
        student.load_state_dict(state["learned"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        seen, spent = state["seen"], state["spent"]
        print(f"Resuming after {seen} examples and {spent / 60:.1f} minutes.", flush=True)

    def share_done() -> float:
        return max(spent / budget, seen / (MAX_EPOCHS * len(examples)))

    started, saved_at, progress, loss = time.monotonic() - spent, spent, Progress("Training"), 0.0
    while (share := share_done()) < 1:
        batch = [_nth(examples, number) for number in range(seen, seen + EXAMPLES_A_STEP)]
        num_tokens, total = sum(len(example.answer) for example in batch), 0.0
        for number, example in enumerate(batch, seen):
            with accelerator.autocast():
                part = student(example, random.Random(number)) / num_tokens
            accelerator.backward(part)
            total += part.item()
        optimizer.param_groups[0]["lr"] = peak * min(0.1 + share / WARM_UP, 1 - share)
        if torch.nn.utils.clip_grad_norm_(learned.values(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()

        seen, spent = seen + len(batch), time.monotonic() - started
        loss = 0.95 * loss + 0.05 * total if loss else total
        if spent - saved_at > min(30, budget / 20) or share_done() >= 1:
            state = {"learned": learned, "optimizer": optimizer.state_dict()}
            torch.save(state | {"seen": seen, "spent": spent}, saved.with_suffix(".new"))
            saved.with_suffix(".new").replace(saved)
            saved_at = spent
        progress.show(share_done(), spent, f"{seen} examples, loss {loss:.2f}")


def _has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported()


def _nth(examples: list[Example], number: int) -> Example:
    """Each epoch has an order of its own, which a resumed run finds again."""
    epoch, place = divmod(number, len(examples))
    return random.Random(epoch).sample(examples, len(examples))[place]
