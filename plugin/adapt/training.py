"""The training loop. Its schedule follows the clock, so that it ends when the budget does."""

import io
import itertools
import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator, PartialState

from ..disk import write_whole
from .examples import Example
from .progress import Progress
from .student import Student, loss

# As a share of a typical weight, whose size differs tenfold between families of models.
LEARNING_RATE = 0.01
# The share of the run over which the learning rate rises. It then falls linearly to zero.
WARM_UP = 0.02
# More give a steadier gradient, and fewer steps within the budget.
EXAMPLES_A_STEP_ON_CPU, EXAMPLES_A_STEP = 2, 8
# More would only learn a small file by heart. A sequential drafter, with no masks to learn, does so
# sooner.
MAX_EPOCHS, MAX_SEQUENTIAL_EPOCHS = 8, 2
# The most training that SIGKILL or a power cut loses, in seconds and as a share of a short budget.
SAVE_SECONDS, SAVE_SHARE = 30, 0.05


def train(student: Student, examples: list[Example], budget: float, saved: Path) -> None:
    """Trains for `budget` seconds, counting those of the run that `saved` was left by."""
    accelerator = Accelerator(mixed_precision="bf16" if _has_fast_bf16() else "no")
    learned = student.learned()
    optimizer = torch.optim.AdamW(learned.values(), betas=(0.9, 0.98), weight_decay=0)
    peak, seen, spent = LEARNING_RATE * student.typical_weight(), 0, 0.0
    step_size = EXAMPLES_A_STEP_ON_CPU if accelerator.device.type == "cpu" else EXAMPLES_A_STEP
    num_epochs = MAX_SEQUENTIAL_EPOCHS if student.mask_token is None else MAX_EPOCHS
    if saved.exists():
        state = torch.load(saved, map_location=accelerator.device)
        if state["learned"].keys() != learned.keys():
            raise ValueError(
                f"{saved} was trained for another kind of device. Resume it on that kind, or "
                "delete that file to train again on the same answers."
            )
        student.load_state_dict(state["learned"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        seen, spent = state["seen"], state["spent"]
        print(f"Resuming after {seen} examples and {spent / 60:.1f} minutes.", flush=True)

    def share_done() -> float:
        return max(spent / budget, seen / (num_epochs * len(examples)))

    def save() -> None:
        state = {"learned": learned, "optimizer": optimizer.state_dict()}
        torch.save(state | {"seen": seen, "spent": spent}, data := io.BytesIO())
        write_whole(saved, data.getbuffer())

    started, saved_at, mean = time.monotonic() - spent, spent, 0.0
    upcoming = shuffled(examples, seen)
    try:
        with Progress("Training", share_done()) as progress:
            while (share := share_done()) < 1:
                batch = list(itertools.islice(upcoming, step_size))
                num_tokens, total = sum(len(example.answer) for example in batch), 0.0
                rngs = [random.Random(number) for number in range(seen, seen + len(batch))]
                passes = student.passes(batch, rngs)
                while results := accelerator.autocast()(next)(passes, None):
                    part = torch.stack([loss(*it) for it in results]).sum() / num_tokens
                    accelerator.backward(part)
                    total += part.item()
                optimizer.param_groups[0]["lr"] = peak * min(0.1 + share / WARM_UP, 1 - share)
                with _signals_delayed():  # What is saved must never be half of an update.
                    if torch.nn.utils.clip_grad_norm_(learned.values(), 1.0).isfinite():
                        optimizer.step()
                    optimizer.zero_grad()
                    seen, spent = seen + len(batch), time.monotonic() - started
                if spent - saved_at > min(SAVE_SECONDS, SAVE_SHARE * budget):
                    save()
                    saved_at = spent
                mean = 0.95 * mean + 0.05 * total if mean else total
                progress.show(share_done(), f"{seen} examples, loss {mean:.2f}")
    except KeyboardInterrupt:
        if spent > saved_at:
            save()
        raise
    if spent > saved_at:
        save()


def shuffled(examples: list[Example], seen: int) -> Iterator[Example]:
    """Goes on after `seen` examples. An epoch's number seeds its order, so a resumed run has it."""
    first_epoch, skipped = divmod(seen, len(examples))
    epochs = (
        random.Random(n).sample(examples, len(examples)) for n in itertools.count(first_epoch)
    )
    return itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)


@contextmanager
def _signals_delayed() -> Iterator[None]:
    received: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    previous = {it: signal.signal(it, lambda number, _: received.append(number)) for it in stops}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for received_number in received:
        signal.raise_signal(received_number)


def _has_fast_bf16() -> bool:
    if PartialState().device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported()
