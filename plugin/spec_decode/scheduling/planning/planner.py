"""The planner: `plan` before each step, `observe` after it, and `finish` when a request ends."""

from collections.abc import Mapping

import numpy as np

from ...values import (
    NOT_WORTHWHILE,
    PAST_CONTEXT,
    SWITCHED_OFF,
    TOO_SHORT,
    DraftPlan,
    DraftWork,
    TargetWork,
)
from . import offers
from .choice import Choice, Chooser
from .draft_kv import DraftKV
from .tally import Tally
from .values import Batch, Offer, Request, Setup, StepRecord, Verdict

# A shorter one costs the drafter less than the step without drafts that putting it off would add.
LONG_PROMPT = 64


class Planner:
    def __init__(self, setup: Setup, draft_kv: DraftKV) -> None:
        self.setup, self.draft_kv, self.tally = setup, draft_kv, Tally()
        self.chooser = Chooser(setup) if len(setup.k_values) > 1 else None
        self.fixed_k = setup.k_values[-1]
        # The last step that was observed. The next one verifies its drafts.
        self.previous = StepRecord()
        # The requests whose next drafts are blanks.
        self.padded: set[str] = set()
        # The most tokens that a source gives a request in this step, and the gain with them.
        self.longest_offer, self.offers_gain = 0, 1.0

    def take_offers(
        self, given: Mapping[str, Offer], lengths: Mapping[str, int], context: float
    ) -> dict[str, tuple[int, float]]:
        """It comes before `plan`. lengths: the drafter's, for each request that decodes.

        Returns how many of each offer's tokens to verify, and its request's `need` after that.
        """
        bar = offers.sure_rate(self.setup, self.tally.drafters_rate)
        taken = {
            # Blanks are displaced by anything.
            name: min(offers.num_sure(offer, bar * (name not in self.padded)), lengths[name])
            for name, offer in given.items()
        }
        self.offers_gain = 1.0
        can_extend = any(count == lengths[name] for name, count in taken.items())
        if can_extend and self.chooser and self.chooser.costs.num_steps:
            last = self.previous
            drafting = DraftWork(last.drafts.cost, not last.plan.skips)
            step = offers.Step(lengths, context, self.accepted, drafting)
            self.offers_gain = offers.extend(self.setup, self.chooser.costs, step, given, taken)
        self.longest_offer = max(taken.values(), default=0)
        return {
            name: (count, offers.need_after(given[name], count, bar))
            for name, count in taken.items()
            if count
        }

    @property
    def accepted(self) -> np.ndarray:
        """How many of the drafter's drafts are expected to be accepted, for each number of them."""
        if not self.chooser:
            return np.arange(self.setup.k_values[-1] + 1) / 2
        return np.append(0, self.chooser.rates.accepted.rates.cumprod().cumsum())

    def plan(self, batch: Batch) -> DraftPlan:
        self._admit(batch)
        # Nothing has been drafted for a new request, so any drafts that it has are blanks too.
        blank = frozenset(
            it.id
            for it in batch.requests
            if it.num_verified and (it.is_new or it.id in self.padded)
        ).difference(batch.expected)
        lengths, choice = self._lengths(batch, blank)
        allowance = choice.allowance + self._put_off_prompts(batch, lengths)
        ends = self._ration(batch, lengths, allowance)
        # A request with a K in the middle of its prompt gets no drafts yet, but is prefilled.
        longest = max(lengths.values()) if batch.uses_drafts else 0
        if self.setup.drafts_in_lockstep:
            longest = batch.fixed_k
        elif self.chooser:
            longest = next(k for k in self.setup.k_values if k >= longest)
        padded = self._pad(batch, lengths, longest)
        plan = DraftPlan(longest, lengths, padded, blank, not ends and self._skips(batch, lengths))
        costs = choice.costs if longest else None
        plan = plan._replace(catch_up_ends=ends, costs=costs, expected=batch.expected)
        if self.setup.catches_up:
            plan = self._with_draft_prefill(batch, plan)
        return plan._replace(work=self._work(batch, plan))

    def observe(self, record: StepRecord) -> None:
        previous, self.previous = self.previous, record
        verdicts = self._verdicts(previous, record)
        self.tally.observe(verdicts.values())
        self.tally.count_by_source(record)
        if not (self.chooser and record.plan.work):
            return
        timed = record
        if record.is_drafting_queued:
            # If the two share no request, the engine may have stood idle while that drafting ran.
            follows = not previous.plan.lengths.keys().isdisjoint(record.plan.lengths)
            timed = previous if follows else StepRecord()
        draft = timed.plan.work[1] if timed.plan.work else DraftWork()
        draft = draft._replace(cost=timed.drafts.cost)
        if not record.drafts.warms_up:
            self.chooser.costs.observe(record.plan.work[0], draft, record.seconds)
        self.chooser.rates.observe(verdicts)

    def _verdicts(self, previous: StepRecord, record: StepRecord) -> dict[str, Verdict]:
        planned, verdicts = previous.plan.lengths, {}
        trimmed = {name for name, it in previous.drafts.lengths.items() if it < planned[name]}
        for name in record.plan.lengths:
            # Under async scheduling a request can end while one more step of it is in flight.
            counts = name in self.tally.reasons and name not in record.plan.blank
            counts &= name not in record.plan.expected
            if counts and (name in record.verdicts or name in trimmed):
                verdicts[name] = Verdict(*record.verdicts.get(name, (0, 0)), name in trimmed)
        return verdicts

    def finish(self, request_id: str, answer_length: int | None) -> None:
        """answer_length: None if it was aborted, which says nothing of how long answers are."""
        self.draft_kv.forget(request_id)
        self.padded.discard(request_id)
        self.tally.finish(request_id)
        if self.chooser:
            self.chooser.rates.forget(request_id)
            self.chooser.put_off.pop(request_id, None)
            if answer_length is not None:
                self.chooser.observe_answer(answer_length)

    @property
    def current_k(self) -> int:
        return max(self.chooser.best_k, self.longest_offer) if self.chooser else self.fixed_k

    @property
    def gain(self) -> float | None:
        """With a fixed K, plain decoding is never timed."""
        return max(self.chooser.gain, self.offers_gain) if self.chooser else None

    def _admit(self, batch: Batch) -> None:
        self.draft_kv.copy(batch.block_copies)
        for request in batch.requests:
            if request.is_new:
                self.draft_kv.forget(request.id)
                self.draft_kv.check_prefix(request)
                if self.chooser and request.adapter:
                    self.chooser.rates.adapters[request.id] = request.adapter

    def _obstacle(self, request: Request) -> str | None:
        """Why the request will never take a draft again."""
        if request.switched_off:
            return SWITCHED_OFF
        limit = self.setup.context_len
        return PAST_CONTEXT if limit is not None and request.length >= limit else None

    def _lengths(self, batch: Batch, blank: frozenset[str]) -> tuple[dict[str, int], Choice]:
        obstacles = [self._obstacle(request) for request in batch.requests]
        able = [it for it, obstacle in zip(batch.requests, obstacles, strict=True) if not obstacle]
        lengths = dict.fromkeys((request.id for request in batch.requests), 0)
        choice = Choice(np.full(len(able), batch.fixed_k))
        if self.setup.has_only_sources:
            choice.lengths[:] = 0
        elif able and self.chooser:
            missing = np.zeros(len(able), int)
            if self.setup.catches_up:
                missing[:] = [self.draft_kv.num_missing(request) for request in able]
            choice = self.chooser.choose(batch, able, missing)
        elif able:
            self.fixed_k = batch.fixed_k
        for request, k in zip(able, choice.lengths.tolist(), strict=True):
            lengths[request.id] = k

        for request, obstacle in zip(batch.requests, obstacles, strict=True):
            is_short = lengths[request.id] or not request.num_generated
            reason = obstacle or (TOO_SHORT if is_short else NOT_WORTHWHILE)
            has_drafts = request.num_verified and request.id not in blank
            self.tally.note(request.id, None if has_drafts else reason)
        return lengths, choice

    def _put_off_prompts(self, batch: Batch, lengths: dict[str, int]) -> int:
        """Takes the K of each request whose first token would wait for the drafter's prefill.

        Returns how many tokens were put off to this step, which may catch up on those at once.
        """
        if not (self.chooser and self.setup.puts_off_prompts):
            return 0
        put_off = self.chooser.put_off
        num_due = sum(put_off.pop(it.id, 0) for it in batch.requests)
        for it in batch.requests:
            ends_prompt = not it.num_generated and it.begin + it.num_tokens >= it.length
            if ends_prompt and it.num_tokens >= LONG_PROMPT and lengths[it.id]:
                lengths[it.id], put_off[it.id] = 0, it.num_tokens
        return num_due

    def _ration(self, batch: Batch, lengths: dict[str, int], allowance: float) -> dict[str, int]:
        """Takes the K of requests that cannot catch up within the allowance. The nearest go first.

        Returns the position up to which one of them catches up for now.
        """
        gaps, ends = self.draft_kv.gaps, {}
        behind = [it for it in batch.requests if lengths[it.id] and it.id in gaps]
        for request in sorted(behind, key=lambda it: it.begin - gaps[it.id]):
            # Under async scheduling, only the positions before the newest token are certain.
            backlog = min(request.begin, request.length - 1) - gaps[request.id]
            if backlog > allowance:
                if allowance >= 1:
                    ends[request.id] = gaps[request.id] + int(allowance)
                lengths[request.id] = 0
            allowance -= backlog
        return ends

    def _pad(self, batch: Batch, lengths: Mapping[str, int], k: int) -> frozenset[str]:
        """The requests that cannot draft, if they alone would keep the batch out of a graph."""
        short = []
        if k and len(lengths) * (1 + k) <= self.setup.graph_tokens:
            short = [request for request in batch.requests if lengths[request.id] < k]
        padded = (
            frozenset(it.id for it in short) if all(map(self._obstacle, short)) else frozenset()
        )
        self.padded = self.padded.difference(lengths) | padded
        return padded

    def _skips(self, batch: Batch, lengths: Mapping[str, int]) -> bool:
        setup = self.setup
        if setup.drafts_in_lockstep:
            return False
        if not setup.needs.kv_cache:
            return not (batch.uses_drafts and any(lengths.values()))
        if setup.catches_up:
            return not any(lengths.values())
        # It must prefill, at once, every position that some request may later draft from.
        if setup.shares_blocks:
            limit = setup.context_len
            return limit is not None and all(it.begin >= limit for it in batch.requests)
        return all(map(self._obstacle, batch.requests))

    def _with_draft_prefill(self, batch: Batch, plan: DraftPlan) -> DraftPlan:
        """Settles which tokens get draft KV in this step."""
        draft_kv, catch_up, skipped_prompts = self.draft_kv, {}, set()
        for request in batch.requests:
            if request.is_new:  # Its prefix may be one that an earlier request skips in this step.
                draft_kv.check_prefix(request)
            # While the drafter runs anyway, a decoding request stays up to date at no extra cost.
            rides_along = not (plan.skips or request.is_prompt or request.id in draft_kv.gaps)
            if plan.lengths[request.id] or rides_along:
                if (start := draft_kv.fill(request)) is not None:
                    catch_up[request.id] = start
            else:
                draft_kv.skip(request)
                if end := plan.catch_up_ends.get(request.id):
                    catch_up[request.id] = draft_kv.fill_until(request.id, end)
                if request.is_prompt:
                    skipped_prompts.add(request.id)
        return plan._replace(catch_up=catch_up, skipped_prompts=frozenset(skipped_prompts))

    def _work(self, batch: Batch, plan: DraftPlan) -> tuple[TargetWork, DraftWork]:
        requests = batch.requests
        num_reqs, context = len(requests), sum(it.length for it in requests) / len(requests)
        num_tokens, each = (
            sum(it.num_tokens for it in requests),
            [it.num_verified for it in requests],
        )
        num_text = num_tokens - sum(each)
        has_graph = min(each) == max(each) and each[0] in self.setup.k_values
        would_fit = num_reqs * (1 + max(each)) <= self.setup.graph_tokens
        is_ragged = would_fit and num_text == num_reqs and not has_graph
        target = TargetWork(num_reqs, context, num_tokens, sum(each), is_ragged)
        if plan.skips:
            return target, DraftWork()
        for request in requests if plan.catch_up or plan.skipped_prompts else ():
            end = plan.catch_up_ends.get(request.id, request.begin)
            num_text += end - plan.catch_up.get(request.id, end)
            num_text -= (request.num_tokens - 1) * (request.id in plan.skipped_prompts)
        return target, DraftWork(num_tokens=num_text, catches_up=bool(plan.catch_up))
