"""Sequential drafts that end where the next token would not repay its cost.

Where a text repeats, a pass is also fed what followed last time. Each such guess that the drafter
would have drafted itself saves a pass, so guesses change the drafts' cost and never the drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.states import RequestState

from ...values import DraftCost, DraftPlan, Drafts, MarginalCosts
from .. import matching
from ..step import DraftContext
from ..trimming import Draft, Trimmer, bin_of
from .base import Parts
from .sequential import Sequential

# A pass of up to so many tokens is mostly bound by memory, so it has room for unlikely guesses.
FREE_TOKENS = 5


@dataclass(kw_only=True)
class ModelDraft(Draft):
    index: int
    # These are in the drafter's tokens. The text ends with the next token, and then comes what the
    # drafter has said. It has KV for the first `num_fed` of all those.
    text: np.ndarray
    said: list[int] = field(default_factory=list)
    num_fed: int

    def unfed(self) -> list[int]:
        """Without room, the next token can wait for the next step."""
        if self.said:
            return self.said[-1:] if self.room else []
        return self.text[self.num_fed : None if self.room else -1].tolist()


class Trimmed(Sequential):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.trimmer = Trimmer()
        # By request index, from its last step. Any that another pass outdates is removed.
        self.last: dict[int, ModelDraft] = {}

    def add_request(self, req_index: int) -> None:
        self.last.pop(req_index, None)

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        if not plan.costs:
            self.last.clear()
            return super().draft(context, plan)
        self.catch_up(context, plan)
        if is_fed := context.batch.has_prefill:
            self.draft_tokens(context, plan._replace(num_drafts=0))
        drafts = self._begin(context, plan, is_fed)
        num_passes, num_made = self.complete(drafts, plan.costs)
        self.last.update((it.index, it) for it in drafts if it.made)
        return collect(drafts, context, plan, DraftCost(num_passes + is_fed, num_made))

    def complete(self, drafts: Sequence[ModelDraft], costs: MarginalCosts) -> DraftCost:
        num_passes = num_made = 0
        self.trimmer.begin(costs)
        while any(it.unfed() for it in drafts):
            num_passes, num_made = num_passes + 1, num_made + self._extend(drafts)
            self.trimmer.end_those_not_worth_a_pass(drafts)
        return DraftCost(num_passes, num_made)

    def _begin(self, context: DraftContext, plan: DraftPlan, is_fed: bool) -> list[ModelDraft]:
        """is_fed: whether the drafter has taken in the tokens that this step kept."""
        batch, limit, drafts = context.batch, self.loaded.max_model_len, []
        each = batch.req_ids, batch.idx_mapping_np.tolist(), context.num_sampled.tolist()
        for name, index, num_new, text in zip(*each, texts_of(context, self.requests), strict=True):
            room = min(plan.lengths[name], limit - len(text)) if num_new else 0
            num_fed = len(text) - 1 - (0 if is_fed else num_new)
            if (last := self.last.pop(index, None)) and len(last.text) == len(text) - num_new:
                num_right = self.trimmer.learn(last, text[-num_new:].tolist())
                # Its accepted drafts have their KV, except the last that was made.
                with_kv = len(last.text) + min(num_right, len(last.made) - 1)
                num_fed = max(num_fed, min(with_kv, len(text) - 1))
            drafts.append(ModelDraft(room, index=index, text=text, num_fed=num_fed))
        return drafts

    def _extend(self, drafts: Sequence[ModelDraft]) -> int:
        """Makes one pass. Returns how many tokens it sampled."""
        inputs, active = [it.unfed() for it in drafts], [it for it in drafts if it.room]
        guesses = self.guess(active, sum(map(len, inputs)))
        rows: list[int] = []
        remaining, end = iter(guesses), 0
        for draft, tokens in zip(drafts, inputs, strict=True):
            if draft.room:
                first = end + len(tokens) - 1
                tokens += next(remaining)
                rows += range(first, end + len(tokens))
            end += len(tokens)
        hidden = self.passes.run_from_host([it.num_fed for it in drafts], inputs)
        for draft, tokens in zip(drafts, inputs, strict=True):
            draft.num_fed += len(tokens)
        if active:
            self.say(self.passes.logits(hidden[rows]), active, guesses)
        for draft in active:  # The KV of a wrong guess is overwritten. The last token has none yet.
            draft.num_fed = len(draft.text) + len(draft.said) - 1
        return len(rows)

    def say(self, logits: Tensor, drafts: list[ModelDraft], guesses: list[list[int]]) -> None:
        """Adds a token to each draft, and one more for each right guess. Each has a row."""
        results = iter(self._sample(logits, drafts, guesses))
        for draft, guessed in zip(drafts, guesses, strict=True):
            own = [next(results) for _ in range(1 + len(guessed))]
            for (token, place), guess in zip(own, [*guessed, None], strict=True):
                draft.said.append(token)
                # The first is always verified, since the planner judges the drafter by it.
                self.trimmer.extend(draft, token, place, at_any_cost=not draft.made)
                if token != guess or not draft.room:
                    break

    def guess(self, drafts: list[ModelDraft], num_tokens: int) -> list[list[int]]:
        """What to feed after each draft, in a pass that has `num_tokens` without the guesses."""
        if not (self.options.copy_repeats and drafts):
            return [[] for _ in drafts]
        spare = self.loaded.max_num_tokens - num_tokens
        free, guesses = (FREE_TOKENS - num_tokens) // len(drafts), []
        for draft in drafts:
            text = np.append(draft.text[-matching.WINDOW :], np.array(draft.said, int))
            tokens, length = matching.continuation_on_host(text, self.ceiling)
            likely = length if length >= matching.LIKELY else 0
            # A match of one token is seldom followed by more than one right guess.
            unlikely = min(free, 2 * length - 1)
            guesses.append(tokens[: min(max(likely, unlikely), draft.room - 1, spare)])
            spare -= len(guesses[-1])
        return guesses

    def _sample(
        self, logits: Tensor, drafts: list[ModelDraft], guesses: list[list[int]]
    ) -> list[tuple[int, int]]:
        """Each row's token, and the bin of its probability."""
        sampler, places = self.passes.sampler, []
        for draft, guessed in zip(drafts, guesses, strict=True):
            first = len(draft.text) + len(draft.made) - 1
            places += [(draft.index, first + depth) for depth in range(1 + len(guessed))]
        indices, positions = np.array(places).T
        logits = logits[:, : sampler.vocab_size]
        probabilities = logits.softmax(-1, torch.float32).numpy()
        is_sampled = sampler.temperature.numpy()[indices] > 0
        if is_sampled.any():
            where = torch.tensor(positions[:, None]), 0, torch.tensor(indices)
            tokens = sampler.sample(logits, *where).numpy()[:, 0]
        else:
            tokens = probabilities.argmax(1)
        own = probabilities[np.arange(len(tokens)), tokens].tolist()
        return list(zip(tokens.tolist(), map(bin_of, own, is_sampled.tolist()), strict=True))


def texts_of(context: DraftContext, requests: RequestState) -> list[np.ndarray]:
    """Each ends with the token that was just sampled, unless its prompt is unfinished."""
    tokens, lengths = requests.all_token_ids.gpu.numpy(), requests.total_len.gpu.numpy()
    return [tokens[index, : lengths[index]] for index in context.batch.idx_mapping_np.tolist()]


def collect(
    drafts: Sequence[Draft], context: DraftContext, plan: DraftPlan, cost: DraftCost
) -> Drafts:
    """vLLM's metrics count the tokens that are not -1."""
    tokens = [it.made[: it.length] + [-1] * (plan.num_drafts - it.length) for it in drafts]
    lengths = {name: it.length for name, it in zip(context.batch.req_ids, drafts, strict=True)}
    return Drafts(torch.tensor(tokens), lengths, cost)
