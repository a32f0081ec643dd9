"""Sequential drafts that end where the next token is no longer worth the planner's price.

The host reads each pass's result, so this is for a device on which that costs no wait.

Where a text repeats, a pass is also fed what followed last time. Each such guess that the drafter
would have drafted itself saves a pass, so guesses change the drafts' cost and never the drafts.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..planning.values import DraftingDone, Prices
from . import repeats
from .confidence import Confidence

if TYPE_CHECKING:
    from ..step import DraftContext
    from .passes import Passes

# A pass of up to so many rows is mostly bound by memory, so it has room for long shots.
FREE_ROWS = 5


@dataclass
class Draft:
    """One request's, in one step."""

    index: int
    # The text ends with the next token. The drafter has KV for its first `num_fed` tokens.
    text: np.ndarray
    num_fed: int
    # The most drafts that it may still get. The target will score `length` of those that are made.
    room: int
    length: int = 0
    made: list[int] = field(default_factory=list)
    bins: list[int] = field(default_factory=list)
    # That all `length` are accepted.
    chance: float = 1.0

    def unfed(self) -> list[int]:
        """Without room, the next token can wait for the next step."""
        if self.made:
            return self.made[-1:] if self.room else []
        return self.text[self.num_fed : None if self.room else -1].tolist()


class Trimmer:
    def __init__(self, passes: Passes, guesses_repeats: bool) -> None:
        self.passes, self.guesses_repeats, self.confidence = passes, guesses_repeats, Confidence()
        # By request index, from its last step. The drafter removes any that another pass outdates.
        self.last: dict[int, Draft] = {}

    def draft(self, context: DraftContext, k: int, is_fed: bool) -> tuple[Tensor, DraftingDone]:
        """Returns [requests, k] drafts that are padded with -1, and what making them took.

        is_fed: whether the drafter has taken in the tokens that this step kept.
        """
        drafts, prices = self._begin(context, is_fed), context.plan.prices
        assert prices
        num_passes = num_rows = 0
        while any(it.unfed() for it in drafts):
            num_passes, num_rows = num_passes + 1, num_rows + self._extend(drafts, prices)
            price = prices.rows[sum(it.length for it in drafts)]
            gains = [it.chance * self.confidence.usual - price if it.room else 0 for it in drafts]
            if sum(gain for gain in gains if gain > 0) <= prices.draft_pass:
                break
            for draft, gain in zip(drafts, gains, strict=True):
                draft.room *= gain > 0
        self.last.update((it.index, it) for it in drafts if it.made)
        padded = [it.made[: it.length] + [-1] * (k - it.length) for it in drafts]
        return torch.tensor(padded), DraftingDone(num_passes, num_rows)

    def _begin(self, context: DraftContext, is_fed: bool) -> list[Draft]:
        batch, limit, drafts = context.batch, self.passes.vllm.max_model_len, []
        texts, lengths = context.requests.all_token_ids.gpu, context.requests.total_len.gpu.numpy()
        each = batch.req_ids, batch.idx_mapping_np.tolist(), context.num_sampled.tolist()
        for name, index, num_new in zip(*each, strict=True):
            text = texts.numpy()[index, : lengths[index]]
            room = min(context.plan.lengths[name], limit - len(text)) if num_new else 0
            num_fed = len(text) - 1 - (0 if is_fed else num_new)
            if (last := self.last.pop(index, None)) and len(last.text) == len(text) - num_new:
                # Its accepted drafts have their KV, except the last that was made.
                num_right = min(self._learn(last, text[-num_new:].tolist()), len(last.made) - 1)
                num_fed = max(num_fed, min(len(last.text) + num_right, len(text) - 1))
            drafts.append(Draft(index, text, num_fed, room))
        return drafts

    def _learn(self, draft: Draft, truth: list[int]) -> int:
        """Returns how many were right. The target's own token judges one that it did not score."""
        for count, (made, place, token) in enumerate(
            zip(draft.made, draft.bins, truth, strict=False)
        ):
            self.confidence.observe(place, made == token)
            if made != token:
                return count
        return min(len(draft.made), len(truth))

    def _extend(self, drafts: list[Draft], prices: Prices) -> int:
        """Makes one pass. Returns the rows that it sampled."""
        inputs, active = [it.unfed() for it in drafts], [it for it in drafts if it.room]
        spare = self.passes.vllm.max_num_tokens - sum(map(len, inputs))
        free = (FREE_ROWS - sum(map(len, inputs))) // max(len(active), 1)
        rows: list[int] = []
        guesses, end = [], 0
        for draft, tokens in zip(drafts, inputs, strict=True):
            if draft.room:
                guesses.append(self._guess(draft, free)[:spare])
                spare -= len(guesses[-1])
                tokens += guesses[-1]
                rows += range(end + len(tokens) - len(guesses[-1]) - 1, end + len(tokens))
            end += len(tokens)
        hidden = self.passes.run_from_host([it.num_fed for it in drafts], inputs)
        if not active:
            return 0

        results = iter(self._sample(hidden[rows], active, guesses))
        num_scored = sum(it.length for it in drafts)
        for draft, guessed in zip(active, guesses, strict=True):
            own = [next(results) for _ in range(1 + len(guessed))]
            for (token, place), guess in zip(own, [*guessed, None], strict=True):
                draft.made.append(token)
                draft.bins.append(place)
                draft.chance *= self.confidence.chances[place]
                # The first is always scored, since the planner judges the drafter by it.
                if draft.length and draft.chance < prices.rows[num_scored]:
                    draft.room = 0
                    break
                draft.length, draft.room, num_scored = (
                    draft.length + 1,
                    draft.room - 1,
                    num_scored + 1,
                )
                if token != guess:
                    break
        for draft in drafts:
            draft.num_fed = len(draft.text) + len(draft.made) - 1
        return len(rows)

    def _guess(self, draft: Draft, free_rows: int) -> list[int]:
        if not self.guesses_repeats:
            return []
        text = np.append(draft.text[-repeats.WINDOW :], np.array(draft.made, draft.text.dtype))
        following, length = repeats.latest_on_host(text)
        likely = length if length >= repeats.LIKELY else 0
        # A match of one token is seldom followed by more than one right guess.
        long_shots = min(free_rows, 2 * length - 1)
        return following[: min(max(likely, long_shots), draft.room - 1)].tolist()

    def _sample(
        self, hidden: Tensor, drafts: list[Draft], guesses: list[list[int]]
    ) -> list[tuple[int, int]]:
        """Each row's token, and the bin of its probability."""
        sampler, places = self.passes.sampler, []
        for draft, guessed in zip(drafts, guesses, strict=True):
            first = len(draft.text) + len(draft.made) - 1
            places += [(draft.index, first + depth) for depth in range(1 + len(guessed))]
        indices, positions = np.array(places).T
        logits = self.passes.vllm.model.compute_logits(hidden)[:, : sampler.vocab_size]
        probabilities = logits.softmax(-1, torch.float32).numpy()
        is_sampled = sampler.temperature.numpy()[indices] > 0
        if is_sampled.any():
            where = torch.tensor(positions[:, None]), 0, torch.tensor(indices)
            tokens = sampler.sample(logits, *where).numpy()[:, 0]
        else:
            tokens = probabilities.argmax(1)
        own = probabilities[np.arange(len(tokens)), tokens].tolist()
        return list(zip(tokens.tolist(), map(Confidence.bin_of, own, is_sampled), strict=True))
