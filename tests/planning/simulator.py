"""An engine with no model. The real planner and trimmer run it, and a formula times each step."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_volley.spec_decode.scheduling.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.scheduling.planning.planner import Planner
from vllm_volley.spec_decode.scheduling.planning.values import Batch, Request, Setup, StepRecord
from vllm_volley.spec_decode.values import DraftCost, Drafts, Needs
from vllm_volley.spec_decode.worker.trimming import Draft, Trimmer, bin_of

PROMPT, ANSWERS = 100, (300, 900)
# As with vLLM's default of 2,048 tokens a step.
PROMPTS_A_STEP = 20
# A step's time is off by up to 30% either way, and one step in 200 takes ten times as long.
JITTER, STALLS = 0.3, 0.005
SEQUENTIAL, PARALLEL, COPYING = Needs(), Needs(parallel=True), Needs(kv_cache=False, parallel=True)
LONGEST = 15


class Text(NamedTuple):
    """The chance that a draft is accepted, given that those before it were: first, and later."""

    first: float
    later: float

    @property
    def rates(self):
        return np.array([self.first] + [self.later] * (LONGEST - 1))


GOOD, USELESS, CERTAIN = Text(0.8, 0.7), Text(0, 0), Text(1, 1)
# For drafts from text: mostly nothing matches, but a passage that repeats goes on for a while.
REPEATING = Text(0.3, 0.85)


class Device(NamedTuple):
    """Seconds: to read the target's weights, for a token of it, for a draft pass, for its token."""

    read: float
    token: float
    draft_pass: float
    draft_token: float
    needs: Needs
    # An accelerator has graphs, queues its work, and is scheduled a step ahead. A CPU trims.
    is_accelerator: bool = True

    @property
    def k_values(self):
        return [0, 2, 4, 8] if self.is_accelerator else list(range(LONGEST + 1))

    def target(self, num_tokens, total_length, has_graph=True):
        """It reads its weights or computes its tokens, whichever is slower."""
        launches = 0 if has_graph or not self.is_accelerator else 0.15 * self.read
        attention = total_length * self.read * 1e-5
        return np.maximum(self.read, num_tokens * self.token) + attention + launches

    def drafter(self, num_passes, num_tokens):
        return num_passes * self.draft_pass + num_tokens * self.draft_token


DEVICES = {
    "gpu, parallel": Device(6e-3, 3e-5, 1.2e-3, 4e-6, PARALLEL),
    "gpu, sequential": Device(6e-3, 3e-5, 0.8e-3, 2e-6, SEQUENTIAL),
    "gpu, copying": Device(6e-3, 3e-5, 0.2e-3, 0, COPYING),
    "npu, parallel": Device(15e-3, 9e-5, 5e-3, 1e-5, PARALLEL),
    "cpu, sequential": Device(0.16, 0.026, 8e-3, 1.5e-3, SEQUENTIAL, is_accelerator=False),
    "cpu, wide vectors": Device(0.13, 0.007, 8e-3, 6e-4, SEQUENTIAL, is_accelerator=False),
    "cpu, copying": Device(0.13, 0.012, 3e-4, 0, COPYING, is_accelerator=False),
}


@dataclass(slots=True)
class Sequence:
    id: str
    # Which of the texts it is, and how long its answer will be.
    kind: int
    answer: int
    generated: int = 0
    # The positions that have been scheduled, and the drafts that await verification.
    scheduled: int = 0
    drafts: int = 0
    # How many of those are right, and the draft itself if it was trimmed.
    num_right: int = 0
    trimmed: Draft | None = None


class Engine:
    def __init__(self, name, seed, jitter=JITTER):
        self.device = device = DEVICES[name]
        setup = Setup(
            device.k_values,
            device.needs,
            catches_up=device.needs.kv_cache,
            graph_tokens=device.is_accelerator << 20,
            trims=not device.is_accelerator,
        )
        self.planner, self.trimmer, self.jitter = (
            Planner(setup, DraftKV([], None)),
            Trimmer(),
            jitter,
        )
        self.rng, self.ids = np.random.default_rng(seed), map(str, itertools.count())
        self.running, self.in_flight, self.queued_drafting = {}, deque(), 0.0
        self.num_draft_steps = self.longest_draft = 0
        # By request: the tokens that it can expect from each length of its last draft.
        self.expected = {}
        # The longest step that caught up, over the same step without that.
        self.longest_pause = 0.0

    def run(self, concurrency, num_steps, texts=None, answers=None):
        """Keeps so many requests running, which take the texts in turn.

        With `answers`, a length, it runs one batch of those to its end instead.

        Returns its decoding speed over that of each fixed K, untrimmed. The target's time for
        prompts would only dilute the ratio, so it counts on neither side. The drafter's counts on
        both, and so does the backlog that the drafter starts with.
        """
        texts = texts or [REPEATING if self.device.needs == COPYING else GOOD]
        self.rates = np.array([it.rates for it in texts])
        self.log, gaps = [], self.planner.draft_kv.gaps
        staying = list(self.running.values())[:concurrency]
        self.backlog = sum(it.scheduled - gaps.get(it.id, it.scheduled) for it in staying)
        to_come = concurrency if answers else np.inf
        for _ in range(num_steps):
            to_come -= self._admit(concurrency, to_come, answers)
            if not self.running:
                break
            self._schedule(min(concurrency - len(self.running), to_come))
            while len(self.in_flight) > self.device.is_accelerator:
                self._complete(*self.in_flight.popleft())
        return self.against_each_fixed_k()

    def _admit(self, concurrency, to_come, answer):
        while len(self.running) > concurrency:
            self.planner.finish(self.running.popitem()[0], None)
        count = min(concurrency - len(self.running), PROMPTS_A_STEP, to_come)
        for _ in range(count):
            kinds = np.bincount(
                [it.kind for it in self.running.values()], minlength=len(self.rates)
            )
            length = answer or int(self.rng.integers(*ANSWERS))
            new = Sequence(next(self.ids), int(kinds.argmin()), length)
            self.running[new.id], self.max_tokens = new, answer or ANSWERS[1]
        return count

    def _schedule(self, num_waiting):
        sequences = list(self.running.values())
        requests = [
            Request(
                it.id,
                it.scheduled,
                1 + it.drafts if it.scheduled else PROMPT,
                it.drafts,
                PROMPT + it.generated,
                it.generated,
                self.max_tokens,
                False,
                not it.scheduled,
            )
            for it in sequences
        ]
        plan = self.planner.plan(Batch(requests, self.device.k_values[-1], num_waiting))
        self.num_draft_steps += not plan.skips
        accepted = [min(it.num_right, it.drafts) for it in sequences]
        drafts, expected = self._draft(sequences, plan)
        for sequence, request in zip(sequences, requests, strict=True):
            sequence.scheduled += request.num_tokens
            sequence.drafts = drafts.lengths[request.id]
        self.in_flight.append((sequences, requests, plan, accepted, drafts, expected))

    def _draft(self, sequences, plan):
        """Returns the drafts, and the tokens that each request can expect from each length."""
        rates, k = self.rates[[it.kind for it in sequences]], plan.num_drafts
        # A drafter is sure of most tokens and doubts the rest, as a real one is. How sure is each
        # token's true chance, unless it is useless: then it is sure and wrong.
        chances = rates
        if plan.costs:
            chances = self.rng.beta(rates + 1e-6, 1 - rates + 1e-6)
        is_right = self.rng.random(chances.shape) < chances
        for sequence, num_right in zip(sequences, is_right.cumprod(1).sum(1).tolist(), strict=True):
            if sequence.trimmed:
                truth = [True] * min(sequence.num_right, sequence.drafts + 1) + [False]
                self.trimmer.learn(sequence.trimmed, truth[: sequence.drafts + 1])
            sequence.num_right, sequence.trimmed = num_right, None
        if plan.costs:
            sureness = np.where(rates > 0, chances, self.rng.random(rates.shape))
            drafts = self._trim(sequences, plan, sureness.tolist())
        else:
            cost = DraftCost(self.device.needs.num_passes(k), len(sequences) * k)
            drafts = Drafts(None, plan.lengths, DraftCost() if plan.skips else cost)
        by_length = np.ones((len(sequences), 1 + LONGEST))
        by_length[:, 1:] += chances.cumprod(1).cumsum(1)
        return drafts, by_length

    def _trim(self, sequences, plan, sureness):
        is_model, num_passes = self.device.needs.kv_cache, 0
        drafts = [Draft(plan.lengths[it.id]) for it in sequences]
        self.trimmer.begin(plan.costs)
        while any(it.room for it in drafts):
            for draft, own in zip(drafts, sureness, strict=True):
                if draft.room:
                    place, is_first = bin_of(own[num_passes], False), not num_passes
                    self.trimmer.extend(draft, True, place, at_any_cost=is_model and is_first)
            num_passes += 1
            if is_model:
                self.trimmer.end_those_not_worth_a_pass(drafts)
        for sequence, draft in zip(sequences, drafts, strict=True):
            sequence.trimmed = draft
        lengths = {it.id: it.trimmed.length for it in sequences}
        cost = DraftCost(num_passes if is_model else 1, sum(len(it.made) for it in drafts))
        return Drafts(None, lengths, cost)

    def _target_seconds(self, requests):
        each = [it.num_tokens for it in requests]
        has_graph = min(each) == max(each) and each[0] - 1 in self.device.k_values
        return self.device.target(sum(each), sum(it.length for it in requests), has_graph)

    def _drafter_seconds(self, requests, plan, cost):
        """For its drafts, and for catching up."""
        if plan.skips:
            return 0.0, 0.0
        taken = sum(1 if it.id in plan.skipped_prompts else it.num_tokens for it in requests)
        ends = {it.id: it.begin for it in requests} | plan.catch_up_ends
        behind = sum(ends[name] - start for name, start in plan.catch_up.items())
        drafting = self.device.drafter(cost.num_passes, taken + cost.num_drafts)
        return drafting, self.device.drafter(bool(plan.catch_up), behind)

    def _complete(self, sequences, requests, plan, accepted, drafts, expected):
        target = self._target_seconds(requests)
        drafting, catching_up = self._drafter_seconds(requests, plan, drafts.cost)
        drafter = drafting + catching_up
        self.longest_pause = max(self.longest_pause, 1 + catching_up / (target + drafting))
        decoding = [it for it in requests if not it.is_new]
        counted = self._target_seconds(decoding) if decoding else 0
        by_length = np.array([self.expected[it.id] for it in decoding]).reshape(-1, 1 + LONGEST)
        tokens = by_length[np.arange(len(decoding)), [it.num_verified for it in decoding]].sum()
        each_k = by_length.sum(0)
        self.expected = dict(zip((it.id for it in requests), expected, strict=True))
        sizes = len(decoding), len(requests) - len(decoding), sum(it.length for it in decoding)
        self.log.append((counted + drafter, tokens, *sizes, *each_k))
        self.longest_draft = max(self.longest_draft, *drafts.lengths.values())

        if self.device.is_accelerator:
            drafter, self.queued_drafting = self.queued_drafting, drafter
        seconds = (target + drafter) * (1 + self.jitter * self.rng.uniform(-1, 1))
        seconds *= 10 if self.rng.random() < STALLS else 1
        pairs = list(zip(requests, accepted, strict=True))
        verdicts = {it.id: (it.num_verified, n) for it, n in pairs if it.num_verified}
        self.planner.observe(
            StepRecord(plan, seconds, verdicts, drafts, self.device.is_accelerator)
        )
        for sequence, (request, num_accepted) in zip(sequences, pairs, strict=True):
            sequence.scheduled -= request.num_verified - num_accepted
            sequence.generated += 1 + num_accepted
            if sequence.generated >= sequence.answer and self.running.pop(sequence.id, None):
                self.planner.finish(sequence.id, sequence.generated)

    def against_each_fixed_k(self, num_steps=None):
        """Over the last run, or its first steps."""
        seconds, tokens, num_reqs, num_prompts, length, *each_k = np.transpose(self.log[:num_steps])
        device, ratios = self.device, {}
        for k in device.k_values:
            size = num_reqs * (1 + k)
            drafting = device.drafter(device.needs.num_passes(k), size + num_reqs * k)
            step = device.target(size, length) + bool(k) * drafting
            prefill = bool(k) * (num_prompts.sum() * PROMPT + self.backlog) * device.draft_token
            ratios[k] = ((tokens / np.maximum(each_k[k], 1) * step).sum() + prefill) / seconds.sum()
        return ratios
