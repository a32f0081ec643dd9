"""Drafts with no model, by copying from text: the n-gram and suffix methods."""

import torch

from ...values import DraftCost, DraftPlan, Drafts
from ..sources import matching
from ..sources.answers import EarlierAnswers
from ..sources.base import Source
from ..sources.matching import Match
from ..sources.repeats import Repeats
from ..step import DraftContext
from ..trimming import BINS, Draft, Trimmer, bin_of
from .base import Drafter, Parts
from .trimming import collect, texts_of


class Copying(Drafter):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        spec = parts.config.speculative_config
        lengths = spec.prompt_lookup_min or 1, spec.prompt_lookup_max or matching.LONGEST
        self.sources: list[Source] = [Repeats(parts.requests, *lengths)]
        if self.needs.earlier_answers:
            self.sources.append(EarlierAnswers(parts.requests, spec, parts.device))
        self.trimmer = Trimmer()
        # By request index: its last draft, and the length of the text that it followed.
        self.last: dict[int, tuple[Draft, int]] = {}

    def receive(self, plan: DraftPlan) -> None:
        for source in self.sources:
            source.receive(plan)

    def add_request(self, req_index: int) -> None:
        self.last.pop(req_index, None)

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        if not plan.num_drafts:
            return self.as_planned(context.num_sampled[:, None], plan)
        best, *others = (source.expect(context, plan) for source in self.sources)
        for other in others:
            is_surer = (other.length > best.length) & (other.tokens >= 0)
            tokens = torch.where(is_surer, other.tokens, best.tokens)
            best = Match(tokens, torch.maximum(best.length, other.length))
        if plan.costs:
            self.trimmer.begin(plan.costs)
            return self._trim(best, context, plan)
        # Where nothing matches, any token will do that has an embedding.
        return self.as_planned(best.tokens.clamp(min=0), plan)

    def _trim(self, match: Match, context: DraftContext, plan: DraftPlan) -> Drafts:
        batch, drafts = context.batch, []
        indices, texts = batch.idx_mapping_np.tolist(), texts_of(context, self.requests)
        each = batch.req_ids, indices, texts, context.num_sampled.tolist()
        for name, index, text, num_new in zip(*each, strict=True):
            last, length = self.last.pop(index, (None, 0))
            if last:
                self.trimmer.learn(last, text[length:].tolist())
            drafts.append(Draft(plan.lengths[name] if num_new else 0))
            self.last[index] = drafts[-1], len(text)

        is_sampled, lengths = context.temperature.numpy()[indices] > 0, match.length[:, 0].tolist()
        # A token at a time, so that the cheapest verification goes to the likeliest drafts.
        for depth, tokens in enumerate(match.tokens.T.tolist()):
            for draft, token, length, is_hot in zip(
                drafts, tokens, lengths, is_sampled, strict=True
            ):
                draft.room *= token >= 0
                if draft.room:  # Each token that is accepted makes the match one longer.
                    self.trimmer.extend(draft, token, bin_of((length + depth) / BINS, is_hot))
        return collect(drafts, context, plan, DraftCost(1, sum(len(it.made) for it in drafts)))
