"""A sequential drafter that reads and says the text in its own tokens, which are not the target's.

What it says is tokenized for the target as it comes. So several of its tokens may make one draft,
as digits do, and one may make several.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...config import own_tokens, vocabulary
from ...config.own_tokens import OwnText
from ...values import DraftPlan, Drafts, MarginalCosts
from ..passes.translation import OtherTokens
from ..step import DraftContext
from ..trimming import bin_of
from .base import Parts
from .trimmed import ModelDraft, Trimmed, collect, texts_of


@dataclass(kw_only=True)
class OwnDraft(ModelDraft):
    own: OwnText
    # The first position that the drafter may not write to.
    limit: int
    # The target's last token. If the text ends in white space that one of the drafter's tokens may
    # run past, that is left off `text`, and the drafter must say it again.
    last_token: int = 0
    pending: bytes = b""
    # The drafter's probability of the last token that was made.
    sureness: float = 1.0


class Retokenized(Trimmed):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert parts.spec.format
        assert parts.spec.format.token_map
        self.token_map, spec = parts.spec.format.token_map, parts.config.speculative_config
        self.target, self.own = vocabulary.of_both(
            spec.target_model_config, spec.draft_model_config
        )
        self.translation = OtherTokens(0, self.token_map, self.passes.input_ids)
        self.spaces = {token: text for token, text in self.own.texts.items() if text.isspace()}
        self._ways_on = functools.lru_cache(1 << 12)(self._find_ways_on)
        # By request index.
        self.states: dict[int, OwnDraft] = {}

    def add_request(self, req_index: int) -> None:
        self.states.pop(req_index, None)

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        if not plan.lengths:  # vLLM made the step up.
            return super().draft(context, plan._replace(costs=None))
        batch = context.batch
        ends = batch.seq_lens[: batch.num_reqs] - context.num_rejected
        each = batch.req_ids, batch.idx_mapping_np.tolist(), context.num_kept.tolist()
        drafts = [
            self._resume(plan, name, index, text[: end + 1], end - num_kept, bool(num_new))
            for name, index, num_kept, text, end, num_new in zip(
                *each,
                texts_of(context, self.requests),
                ends.tolist(),
                context.num_sampled.tolist(),
                strict=True,
            )
        ]
        self._read_ahead(drafts)
        free = MarginalCosts([0] * (len(drafts) * self.ceiling + 1), 0)
        return collect(drafts, context, plan, self.complete(drafts, plan.costs or free))

    def _resume(
        self, plan: DraftPlan, name: str, index: int, text: np.ndarray, begin: int, may_draft: bool
    ) -> OwnDraft:
        """text: the target's, up to its next token. This step computed it from `begin`."""
        last, start = self.states.get(index), plan.catch_up.get(name, begin)
        follows = last is not None and last.own.num_read == start + 1
        is_behind = name in plan.skipped_prompts or (last is not None and not follows)
        own = last.own if last else OwnText(self.target, self.own, self.token_map)
        if is_behind and name not in plan.catch_up:
            return OwnDraft(0, index=index, text=text[:0], num_fed=0, own=own, limit=0)
        text = text[: plan.catch_up_ends.get(name, len(text)) + 1]
        if last and last.made:
            self.trimmer.learn(last, text[own.num_read :].tolist())
        if own.num_read > len(text):
            own = OwnText(self.target, self.own, self.token_map)
        limit = min(own_tokens.num_positions(len(text) - 1), self.loaded.max_model_len)
        tokens = own.read(text[own.num_read :].tolist())
        has_room = may_draft and len(tokens) < min(limit, self.passes.context_len or limit)
        room = has_room * min(
            plan.lengths[name], plan.num_drafts, self.loaded.max_model_len - len(text)
        )

        draft = OwnDraft(
            room, index=index, text=np.array(tokens[: limit + 1]), num_fed=0, own=own, limit=limit
        )
        draft.last_token, space = int(text[-1]), self.spaces.get(tokens[-1])
        if room and space and len(tokens) > 1 and len(self._ways_on(draft.last_token, space)) > 1:
            draft.text, draft.pending = draft.text[:-1], space
        # A block that the target has filled holds the drafter's positions of the same numbers.
        num_fed = _num_shared(last, draft.text) if last and follows else start
        draft.num_fed = min(num_fed, len(draft.text) - 1)
        self.states[index] = draft
        return draft

    def _read_ahead(self, drafts: list[OwnDraft]) -> None:
        """Feeds text until what is left fits in one pass."""
        most = self.loaded.max_num_tokens
        while sum(len(it.unfed()) for it in drafts) > most:
            inputs, spare = [], most
            for draft in drafts:
                inputs.append(draft.text[draft.num_fed : -1][:spare].tolist())
                spare -= len(inputs[-1])
            self.passes.run_from_host([it.num_fed for it in drafts], inputs)
            for draft, tokens in zip(drafts, inputs, strict=True):
                draft.num_fed += len(tokens)

    def _find_ways_on(self, last_token: int, pending: bytes) -> list[int]:
        """The drafter's tokens that agree with `pending`, and with the target's ending there."""
        return [
            token
            for token, text in self.spaces.items()
            if pending.startswith(text)
            or (
                text.startswith(pending)
                and self.target.join(last_token, text[len(pending) :])[:1] == (last_token,)
            )
        ]

    def guess(self, drafts: list[OwnDraft], num_tokens: int) -> list[list[int]]:  # type: ignore[override]
        guesses = super().guess([*drafts], num_tokens)
        spare = self.loaded.max_num_tokens - num_tokens - sum(map(len, guesses))
        for draft, guessed in zip(drafts, guesses, strict=True):
            if draft.pending and not guessed and spare:
                guessed += self.own.split(draft.pending)[:1]
                spare -= 1
            del guessed[draft.limit - len(draft.text) - len(draft.said) :]
        return guesses

    def say(self, logits: Tensor, drafts: list[OwnDraft], guesses: list[list[int]]) -> None:  # type: ignore[override]
        rows = logits.split([1 + len(it) for it in guesses])
        for draft, guessed, own_rows in zip(drafts, guesses, rows, strict=True):
            for row, guess in zip(own_rows, [*guessed, None], strict=True):
                self._say_one(draft, row)
                draft.room *= len(draft.text) + len(draft.said) <= draft.limit
                if draft.said[-1] != guess or not draft.room:
                    break

    def _say_one(self, draft: OwnDraft, logits: Tensor) -> None:
        is_sampled = bool(self.passes.sampler.temperature[draft.index] > 0)
        if pending := draft.pending:
            ways = self._ways_on(draft.last_token, pending)
            sureness, choice = logits[ways].softmax(0, torch.float32).max(0)
            draft.said.append(ways[choice])
            text = self.spaces[draft.said[-1]]
            draft.pending, made = pending[len(text) :], self.target.split(text[len(pending) :])
            return self._make(draft, made, float(sureness), is_sampled)

        token = int(logits.argmax())
        if is_sampled:
            token = self._share_noise(draft, logits, token)
        draft.said.append(token)
        sureness, last = logits.softmax(0, torch.float32)[token], next(reversed(draft.made), None)
        made = draft.own.in_targets_tokens(last, token)
        if made in ((), (last,)):  # The target has nothing like it.
            draft.room = 0
        elif last is None or made[0] == last:
            self._make(draft, made[last is not None :], float(sureness), is_sampled)
        else:
            self.trimmer.retract(draft)
            self._make(draft, made, draft.sureness * float(sureness), is_sampled)

    def _share_noise(self, draft: OwnDraft, logits: Tensor, likeliest: int) -> int:
        """Samples among the target's tokens, with the noise of the target's next position."""
        position = torch.tensor([[draft.own.num_read + len(draft.made) - 1]])
        logits = self.translation.logits(logits[None])
        token = int(self.passes.sampler.sample(logits, position, 0, torch.tensor([draft.index])))
        is_own = self.token_map.starts[likeliest] == token or self.token_map.outputs[token] < 0
        return likeliest if is_own else int(self.token_map.outputs[token])

    def _make(
        self, draft: OwnDraft, tokens: tuple[int, ...], sureness: float, is_sampled: bool
    ) -> None:
        for token in tokens:
            if draft.room:
                place = bin_of(sureness, is_sampled)
                self.trimmer.extend(draft, token, place, at_any_cost=not draft.made)
                draft.sureness, sureness = sureness, 1.0


def _num_shared(last: ModelDraft, text: np.ndarray) -> int:
    """How many of the tokens that were fed in the last step begin `text`."""
    fed = np.append(last.text, last.said)[: min(last.num_fed, len(text))]
    return int(np.append(fed != text[: len(fed)], True).argmax())
