"""The planner: `plan` before each step, `observe` after it, and `finish` when a request ends."""

from collections.abc import Mapping

import numpy as np

from .choice import Choice, Chooser
from .costs import DraftWork, TargetWork
from .draft_kv import DraftKV
from .tally import NOT_WORTHWHILE, PAST_CONTEXT, SWITCHED_OFF, TOO_SHORT, Tally
from .values import Batch, DraftPlan, Request, Setup, StepRecord

Verdicts = Mapping[str, tuple[int, int]]


class Planner:
    def __init__(self, setup: Setup, draft_kv: DraftKV) -> None:
        self.setup, self.draft_kv, self.tally = setup, draft_kv, Tally()
        self.chooser = Chooser(setup) if len(setup.widths) > 1 else None
        self.fixed_k = setup.widths[-1]
        self.last_observed = DraftPlan()
        self.padded: set[str] = set()
        # The K that a request gets once it has caught up.
        self.promised: dict[str, int] = {}
        # Each request's K in the last step, if the drafter was left to trim it.
        self.ceilings: dict[str, int] = {}

    def plan(self, batch: Batch) -> DraftPlan:
        self._admit(batch)
        # Nothing has been drafted for a new request, so any rows that it has are padding too.
        blank = frozenset(
            it.id for it in batch.requests if it.num_scored and (it.is_new or it.id in self.padded)
        )
        lengths, choice = self._lengths(batch, blank)
        ends = self._ration(batch, lengths, choice.allowance)
        # A request with a K in the middle of its prompt gets no drafts yet, but is prefilled.
        longest = max(lengths.values()) if batch.uses_drafts else 0
        if self.setup.drafts_in_lockstep:
            longest = batch.fixed_k
        elif self.chooser:
            longest = next(width for width in self.setup.widths if width >= longest)
        padded = self._pad(batch, lengths, longest)
        plan = DraftPlan(longest, lengths, padded, blank, not ends and self._skips(batch, lengths))
        plan = plan._replace(catch_up_ends=ends, prices=choice.prices if longest else None)
        if self.setup.catches_up:
            plan = self._with_draft_prefill(batch, plan)
        return plan._replace(work=self._work(batch, plan))

    def observe(self, record: StepRecord) -> None:
        # Under async scheduling a request can end while one more step of it is in flight.
        verdicts = {
            name: verdict
            for name, verdict in record.verdicts.items()
            if name in self.tally.reasons and name not in record.plan.blank
        }
        self.tally.observe(verdicts.values())
        previous, self.last_observed = self.last_observed, record.plan
        if not (self.chooser and record.plan.work):
            return
        target, draft = record.plan.work
        if self.setup.queues_work:
            # vLLM returns a step's tokens before it queues that step's drafting. So the time from
            # one output to the next is the previous step's drafting and this step's target. If
            # the two share no request, the engine may have stood idle while that drafting ran.
            follows = not previous.lengths.keys().isdisjoint(record.plan.lengths)
            draft = previous.work[1] if follows and previous.work else DraftWork()
        if record.drafting:
            num_passes, num_rows = record.drafting
            draft = draft._replace(num_reqs=num_rows / max(num_passes, 1), num_drafts=num_passes)
        self.chooser.costs.observe(target, draft, record.seconds)
        self.chooser.rates.observe(self._as_if_untrimmed(verdicts, record.plan))
        self.chooser.explorer.earn()

    def finish(self, request_id: str, answer_length: int | None) -> None:
        """answer_length: None if it was aborted, which says nothing of how long answers are."""
        self.draft_kv.forget(request_id)
        self.padded.discard(request_id)
        self.promised.pop(request_id, None)
        self.ceilings.pop(request_id, None)
        self.tally.finish(request_id)
        if self.chooser:
            self.chooser.rates.forget(request_id)
            if answer_length is not None:
                self.chooser.observe_answer(answer_length)

    @property
    def current_k(self) -> int:
        return self.chooser.best_k if self.chooser else self.fixed_k

    @property
    def gain(self) -> float | None:
        """With a fixed K, plain decoding is never timed."""
        return self.chooser.gain if self.chooser else None

    def _as_if_untrimmed(self, verdicts: Verdicts, plan: DraftPlan) -> Verdicts:
        """A draft that the drafter left out counts as rejected, or only sure ones would count."""
        counted = {
            name: (max(self.ceilings.get(name, 0), num_scored), num_accepted)
            for name, (num_scored, num_accepted) in verdicts.items()
        }
        self.ceilings = dict(plan.lengths) if plan.prices else {}
        return counted

    def _admit(self, batch: Batch) -> None:
        self.draft_kv.copy(batch.block_copies)
        for request in batch.requests:
            if request.is_new:
                self.draft_kv.forget(request.id)
                self.draft_kv.check_prefix(request)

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
        if able and self.chooser:
            missing = np.zeros(len(able), int)
            if self.setup.catches_up:
                missing[:] = [self.draft_kv.num_missing(request) for request in able]
            choice = self.chooser.choose(batch, able, missing)
        elif able:
            self.fixed_k = batch.fixed_k
        for request, k in zip(able, choice.lengths.tolist(), strict=True):
            lengths[request.id] = max(k, self.promised.pop(request.id, 0))

        for request, obstacle in zip(batch.requests, obstacles, strict=True):
            is_short = lengths[request.id] or not request.num_generated
            reason = obstacle or (TOO_SHORT if is_short else NOT_WORTHWHILE)
            has_drafts = request.num_scored and request.id not in blank
            self.tally.note(request.id, None if has_drafts else reason)
        return lengths, choice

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
                    self.promised[request.id] = lengths[request.id]
                lengths[request.id] = 0
            allowance -= backlog
        return ends

    def _pad(self, batch: Batch, lengths: Mapping[str, int], k: int) -> frozenset[str]:
        """The requests that cannot draft, if they alone would keep the batch out of a graph."""
        short = []
        if k and len(lengths) * (1 + k) <= self.setup.graph_rows:
            short = [request for request in batch.requests if lengths[request.id] < k]
        padded = (
            frozenset(it.id for it in short) if all(map(self._obstacle, short)) else frozenset()
        )
        self.padded = self.padded.difference(lengths) | padded
        return padded

    def _skips(self, batch: Batch, lengths: Mapping[str, int]) -> bool:
        setup = self.setup
        if not setup.has_kv_cache:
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
        num_rows, scored = sum(it.num_rows for it in requests), [it.num_scored for it in requests]
        is_decoding = num_rows == num_reqs + sum(scored)
        has_graph = min(scored) == max(scored) and scored[0] in self.setup.widths
        would_fit = num_reqs * (1 + max(scored)) <= self.setup.graph_rows
        is_ragged = would_fit and is_decoding and not has_graph
        target = TargetWork(num_reqs, context, num_rows, sum(scored), is_ragged)
        if plan.skips:
            return target, DraftWork()
        for request in requests if plan.catch_up or plan.skipped_prompts else ():
            end = plan.catch_up_ends.get(request.id, request.begin)
            num_rows += end - plan.catch_up.get(request.id, end)
            num_rows -= (request.num_rows - 1) * (request.id in plan.skipped_prompts)
        num_drafts = self.setup.num_drafted(plan.num_drafts)
        return target, DraftWork(num_reqs, context, num_drafts, num_rows, bool(plan.catch_up))
