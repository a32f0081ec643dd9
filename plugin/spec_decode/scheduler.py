"""Decides which requests get drafts and how many, in the engine's process."""

import time
from typing import Any

import numpy as np
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from . import gauges, in_use, plan
from .backlog import Backlog
from .config import ModelConfig
from .costs import Step
from .options import switched_off
from .policy import Load, Policy


class Scheduler(scheduler.Scheduler):
    dynamic_sd_lookup: list[int] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        family = self.vllm_config.speculative_config.speculator_config
        self.draft_context_len: int | None = getattr(family, "draft_context_len", None)
        # Without a table of K, the host pads a prompt's last token with K rows that nothing
        # drafted, and returns those rows among the prompt's log-probabilities.
        fixed = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        self.dynamic_sd_lookup = self.dynamic_sd_lookup or fixed
        self.current_k = self.num_spec_tokens

        adaptive = plan.is_adaptive(self.vllm_config)
        self.policy = Policy(plan.lengths(self.vllm_config)) if adaptive else None
        # The target's features are gone after their step, so such a drafter cannot catch up.
        # One with no cache at all has nothing to catch up with.
        self.needs_features = family.base_method == "eagle3"
        self.catches_up = adaptive and isinstance(family, ModelConfig)
        self.backlog = Backlog(self.kv_cache_manager, self.kv_cache_config.kv_cache_groups)
        # By the id of each scheduler output that is in flight: its step, and when it was made.
        self.in_flight: dict[int, tuple[Step, float]] = {}
        self.last_done = 0.0
        self.reached, self.accepted = np.zeros((2, self.num_spec_tokens))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            if request.spec_token_ids and not self._takes_drafts(request):
                request.spec_token_ids = []
        return super().schedule(*args, **kwargs)

    def _takes_drafts(self, request: Request) -> bool:
        if self.draft_context_len is not None and request.num_tokens > self.draft_context_len:
            return False
        return not switched_off(request.sampling_params)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        output = scheduler_output
        requests = [self.requests[name] for name in output.num_scheduled_tokens]
        takers = [request for request in requests if self._takes_drafts(request)]
        if self.catches_up:
            self._update_backlog(output)
        if self.policy and requests:
            self._adapt(self.policy, output, requests, takers)
        elif takers:
            self.current_k = output.num_spec_tokens_to_schedule
        if not takers:
            output.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(output)

    def _update_backlog(self, output: SchedulerOutput) -> None:
        self.backlog.forget(output.finished_req_ids)
        self.backlog.copy(output.kv_cache_block_copies or ())
        for new in output.scheduled_new_reqs:  # Those that resume after preemption are here too.
            self.backlog.admit(new.req_id, new.num_computed_tokens)

    def _adapt(
        self,
        policy: Policy,
        output: SchedulerOutput,
        requests: list[Request],
        takers: list[Request],
    ) -> None:
        context = sum(request.num_tokens for request in requests) / len(requests)
        k, rests = 0, True
        if takers:
            num_unread = sum(map(self._num_unread, takers)) if self.catches_up else 0
            left = sum(policy.tokens_left(it.num_output_tokens, it.max_tokens) for it in takers)
            load = Load(self._batch_size(output), context, num_unread, left / len(takers))
            choice = policy.choose(load, not output.skip_drafts)
            k = 0 if output.skip_drafts else choice.num_drafts
            rests, self.current_k = choice.rests, choice.best
        if self.needs_features and (takers or self.cache_config.enable_prefix_caching):
            rests = False
        # How many drafts were kept may not be known yet, and the backlog needs exact lengths.
        rests &= not output.scheduled_spec_decode_tokens

        unread = self._unread(output, requests, rests) if self.catches_up else ()
        output.num_spec_tokens_to_schedule, output.volley_plan = k, plan.Plan(rests, unread)
        num_rows = output.total_num_scheduled_tokens
        num_read = 0 if rests else num_rows + sum(count for _, count in unread)
        num_scored = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        step = Step(len(requests), num_rows, num_scored, context, k, num_read)
        self.in_flight[id(output)] = step, time.perf_counter()

    def _batch_size(self, output: SchedulerOutput) -> int:
        """Counts those that wait behind a prompt, since they will soon join the batch."""
        newest = self.running[-1]
        end = newest.num_computed_tokens + output.num_scheduled_tokens.get(newest.request_id, 0)
        num_joining = len(self.waiting) if end < newest.num_prompt_tokens else 0
        return min(len(self.running) + num_joining, self.max_num_running_reqs)

    def _num_unread(self, request: Request) -> int:
        start = self.backlog.starts.get(request.request_id, request.num_computed_tokens)
        return max(request.num_tokens - 1 - start, 0)

    def _unread(
        self, output: SchedulerOutput, requests: list[Request], rests: bool
    ) -> tuple[tuple[str, int], ...]:
        unread, backlog = [], self.backlog
        new = {request.req_id for request in output.scheduled_new_reqs}
        for request in requests if rests or backlog.stale_blocks or backlog.starts else ():
            name, begin = request.request_id, request.num_computed_tokens
            end = begin + output.num_scheduled_tokens[name]
            if rests and name in new:  # Its prefix may be one that this same step computes.
                backlog.admit(name, begin)
            if rests or (name in backlog.starts and not self._takes_drafts(request)):
                backlog.skip(name, begin, end)
            elif (start := backlog.read(name, begin, end)) < begin:
                unread.append((name, begin - start))
        return tuple(unread)

    def update_from_output(self, scheduler_output: SchedulerOutput, *args: Any) -> Any:
        now, flight = time.perf_counter(), self.in_flight.pop(id(scheduler_output), None)
        outputs = super().update_from_output(scheduler_output, *args)
        if self.policy and flight:
            step, scheduled = flight
            self.policy.observe(step, now - max(scheduled, self.last_done))
            self.policy.acceptance.observe(self.reached, self.accepted)
            self.last_done = now
        self.reached[:] = self.accepted[:] = 0
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self.policy:
            self.policy.observe_answer(request.num_output_tokens)
        return super()._free_request(request, *args, **kwargs)

    def make_spec_decoding_stats(
        self,
        spec_decoding_stats: Any,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> Any:
        # A slot that n-gram drafting left empty was paid for all the same.
        self.reached[: min(max(num_verified_tokens, 1), num_accepted_tokens + 1)] += 1
        self.accepted[:num_accepted_tokens] += 1
        return super().make_spec_decoding_stats(
            spec_decoding_stats, num_draft_tokens, num_accepted_tokens, num_verified_tokens
        )

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) and in_use(self.vllm_config):
            gauges.attach(stats, self.current_k, self.policy.last.gain if self.policy else None)
        return stats


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
