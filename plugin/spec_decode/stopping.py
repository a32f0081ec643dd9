"""Ends one greedy request's sequential draft early, once further passes would add little.

The target still scores K rows. Where its step is bound by memory they cost far less than passes do.
"""

import numpy as np
import torch
from torch import Tensor

# A draft goes on while the drafter gives the whole of it at least this probability.
SURE_ENOUGH = 0.2
# After a repeat of so many tokens, what followed last time is about as good as a pass.
MATCH = 5


class EarlyStop:
    def __init__(self, text: Tensor | None) -> None:
        """text: the request's last tokens, on the CPU, or None to copy nothing."""
        self.text = None if text is None else text.numpy()
        self.confidence = 1.0

    def weigh(self, logits: Tensor) -> None:
        self.confidence *= float(logits.softmax(-1, torch.float32).max())

    def completes(self, drafts: Tensor, done: int) -> bool:
        """Whether to stop after `done` of the drafts. If so, it fills in the others."""
        row = drafts.numpy()[0]
        guess = self._after_a_repeat(row[:done])
        if guess is None and self.confidence < SURE_ENOUGH:
            guess = row[done - 1 : done]
        if guess is not None:
            row[done:] = np.resize(guess, len(row) - done)
        return guess is not None

    def _after_a_repeat(self, drafted: np.ndarray) -> np.ndarray | None:
        if self.text is None:
            return None
        tokens = np.concatenate([self.text, drafted], dtype=np.int32)
        at = tokens[:-1].tobytes().rfind(tokens[-MATCH:].tobytes())
        return None if at < 0 or at % 4 else tokens[at // 4 + MATCH :]
