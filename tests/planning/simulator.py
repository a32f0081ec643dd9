"""An engine with no model. The real planner runs it, and a formula gives the time of a step."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_volley.spec_decode.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.planning.planner import Planner
from vllm_volley.spec_decode.planning.values import Batch, Request, Setup, StepRecord

PROMPT, ANSWERS = 100, (300, 900)
# As with vLLM's default of 2,048 tokens a step.
PROMPTS_A_STEP = 20
# A step's time varies by 4%, and one step in 200 takes ten times as long.
NOISE, STALLS = 0.04, 0.005
# The chance that each draft is accepted, given that those before it were.
GOOD, USELESS = (0.8, 0.72, 0.7, 0.7, 0.7, 0.7, 0.7, 0.7), (0.0,) * 8


class Device(NamedTuple):
    """Seconds: to read the target's weights, for a row of it, for a draft pass, for a row of it."""

    read: float
    row: float
    draft_pass: float
    draft_row: float
    parallel: bool
    # An accelerator has graphs, queues its work, and is scheduled a step ahead.
    is_accelerator: bool = True

    @property
    def widths(self):
        return [0, 2, 4, 8] if self.is_accelerator else list(range(6))

    def target(self, num_rows, total_length, has_graph=True):
        """It reads its weights or computes its rows, whichever is slower."""
        launches = 0 if has_graph or not self.is_accelerator else 0.15 * self.read
        attention = total_length * self.read * 1e-5
        return np.maximum(self.read, num_rows * self.row) + attention + launches

    def drafter(self, num_reqs, num_rows, k):
        passes = 1 if self.parallel else max(k, 1)
        return passes * self.draft_pass + (num_rows + num_reqs * k) * self.draft_row


DEVICES = {
    "gpu, parallel": Device(6e-3, 3e-5, 1.2e-3, 4e-6, True),
    "gpu, sequential": Device(6e-3, 3e-5, 0.8e-3, 2e-6, False),
    "npu, parallel": Device(15e-3, 9e-5, 5e-3, 1e-5, True),
    "cpu, sequential": Device(0.16, 0.026, 8e-3, 1.5e-3, False, is_accelerator=False),
}


@dataclass(slots=True)
class Sequence:
    id: str
    # Which of the texts it is, and how long its answer will be.
    kind: int
    answer: int
    generated: int = 0
    # The positions that have been scheduled, and the drafts that await scoring.
    scheduled: int = 0
    drafts: int = 0


class Engine:
    def __init__(self, name, seed, **setup):
        self.device = device = DEVICES[name]
        queues = device.is_accelerator
        setup = Setup(device.widths, queues_work=queues, graph_rows=queues << 20)._replace(**setup)
        self.planner = Planner(setup, DraftKV([], None))
        self.rng, self.ids = np.random.default_rng(seed), map(str, itertools.count())
        self.running, self.in_flight, self.queued_drafting = {}, deque(), 0.0
        self.num_draft_steps = 0
        # The longest step that caught up, over the same step without that.
        self.longest_pause = 0.0

    def run(self, load, num_steps, texts=(GOOD,)):
        """Keeps `load` requests running, which take the texts' acceptance rates in turn.

        Returns its decoding speed over that of each fixed K. The target's time for prompts would
        only dilute the ratio, so it counts on neither side. The drafter's counts on both, and
        so does the backlog that the drafter starts with.
        """
        self.chances = np.cumprod(texts, axis=1)
        self.tokens = np.pad(self.chances, ((0, 0), (1, 0)), constant_values=1).cumsum(1)
        self.log, gaps = [], self.planner.draft_kv.gaps
        staying = list(self.running.values())[:load]
        self.backlog = sum(it.scheduled - gaps.get(it.id, it.scheduled) for it in staying)
        for _ in range(num_steps):
            self._admit(load, len(texts))
            self._schedule(load - len(self.running))
            while len(self.in_flight) > self.device.is_accelerator:
                self._complete(*self.in_flight.popleft())
        return self._against_each_fixed_k()

    def _admit(self, load, num_kinds):
        while len(self.running) > load:
            self.planner.finish(self.running.popitem()[0], None)
        for _ in range(min(load - len(self.running), PROMPTS_A_STEP)):
            kinds = np.bincount([it.kind for it in self.running.values()], minlength=num_kinds)
            new = Sequence(next(self.ids), int(kinds.argmin()), int(self.rng.integers(*ANSWERS)))
            self.running[new.id] = new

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
                ANSWERS[1],
                False,
                not it.scheduled,
            )
            for it in sequences
        ]
        plan = self.planner.plan(Batch(requests, self.device.widths[-1], num_waiting))
        self.num_draft_steps += not plan.skips
        for sequence, request in zip(sequences, requests, strict=True):
            sequence.scheduled += request.num_rows
            sequence.drafts = plan.lengths[request.id]
        self.in_flight.append((sequences, requests, plan))

    def _seconds(self, requests, plan):
        """The target's and the drafter's."""
        rows = [it.num_rows for it in requests]
        has_graph = min(rows) == max(rows) and rows[0] - 1 in self.device.widths
        target = self.device.target(sum(rows), sum(it.length for it in requests), has_graph)
        if plan.skips:
            return target, 0.0
        num_rows = sum(1 if it.id in plan.skipped_prompts else it.num_rows for it in requests)
        drafter = self.device.drafter(len(requests), num_rows, plan.num_drafts)
        if plan.catch_up:
            ends = {it.id: it.begin for it in requests} | plan.catch_up_ends
            behind = sum(ends[name] - start for name, start in plan.catch_up.items())
            drafter += self.device.drafter(len(requests), behind, 0)
        return target, drafter

    def _complete(self, sequences, requests, plan):
        target, drafter = self._seconds(requests, plan)
        kinds, scored = [it.kind for it in sequences], [it.num_scored for it in requests]
        decoding = [index for index, it in enumerate(requests) if not it.is_new]
        if plan.catch_up:
            ordinary = sum(self._seconds(requests, plan._replace(catch_up={})))
            self.longest_pause = max(self.longest_pause, (target + drafter) / ordinary)
        counted = target
        if len(decoding) < len(requests):
            counted = self._seconds([requests[it] for it in decoding], plan)[0] if decoding else 0
        tokens = self.tokens[kinds, scored][decoding].sum()
        each_k = self.tokens[kinds][decoding].sum(0)
        sizes = (
            len(decoding),
            len(requests) - len(decoding),
            sum(requests[it].length for it in decoding),
        )
        self.log.append((counted + drafter, tokens, *sizes, *each_k))

        if self.device.is_accelerator:
            drafter, self.queued_drafting = self.queued_drafting, drafter
        seconds = (target + drafter) * self.rng.normal(1, NOISE)
        seconds *= 10 if self.rng.random() < STALLS else 1
        luck = self.rng.random((len(requests), 1))
        accepted = np.minimum((luck < self.chances[kinds]).sum(1), scored).tolist()
        verdicts = {it.id: (it.num_scored, n) for it, n in zip(requests, accepted, strict=True)}
        self.planner.observe(
            StepRecord(plan, seconds, {name: it for name, it in verdicts.items() if it[0]})
        )
        for sequence, num_scored, num_accepted in zip(sequences, scored, accepted, strict=True):
            sequence.scheduled -= num_scored - num_accepted
            sequence.generated += 1 + num_accepted
            if sequence.generated >= sequence.answer and self.running.pop(sequence.id, None):
                self.planner.finish(sequence.id, sequence.generated)

    def _against_each_fixed_k(self):
        seconds, tokens, num_reqs, num_prompts, length, *each_k = np.transpose(self.log)
        ratios = {}
        for k in self.device.widths:
            rows = num_reqs * (1 + k)
            step = self.device.target(rows, length) + bool(k) * self.device.drafter(
                num_reqs, rows, k
            )
            prefill = bool(k) * (num_prompts.sum() * PROMPT + self.backlog) * self.device.draft_row
            ratios[k] = ((tokens / np.maximum(each_k[k], 1) * step).sum() + prefill) / seconds.sum()
        return ratios
