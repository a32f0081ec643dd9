"""vLLM's scheduler, which tells the planner about each step and carries out its plan."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ..runtime import logger
from . import graph_sizes, in_use, ranks, spec, traits, transport
from .answers import Answers
from .drafters.base import Needs
from .options import switched_off
from .planning import values
from .planning.draft_kv import DraftKV
from .planning.planner import Planner

# vLLM names the layers of a language model that drafts with this prefix.
DRAFT_LAYERS = "draft_model"
# What to assume of the speculative methods that vLLM serves itself: they never skip a step.
VLLM_DRAFTER = Needs(target_features=True)


class Scheduler(scheduler.Scheduler):
    dynamic_sd_lookup: list[int] | None
    num_spec_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Without a table of K, vLLM pads a prompt's last token with K rows that nothing drafted,
        # and returns those rows among the prompt's log-probabilities.
        has_table, transfer = bool(self.dynamic_sd_lookup), self.vllm_config.kv_transfer_config
        fixed = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        self.dynamic_sd_lookup = self.dynamic_sd_lookup or fixed
        found = None
        if in_use(self.vllm_config):
            found = spec.DraftSpec.of(self.vllm_config.speculative_config)
        self.needs = found.needs if found else VLLM_DRAFTER
        self.planner = self._make_planner(is_vllms_speculator=not (found and found.drafter))
        is_decode_instance = transfer is not None and transfer.is_kv_consumer
        self.pads_arrivals = is_decode_instance and self.planner.setup.graph_rows and not has_table
        # The last plan's K, and the requests that want their prompts' log-probabilities.
        self.latest_k, self.scoring_prompts = 0, set[str]()
        self.answers = None
        if found and self.needs.earlier_answers:
            self.answers = Answers(found.options.single_tenant)
        # How many of its drafts each request may have scored, by the last plan that included it.
        self.draft_lengths: dict[str, int] = {}
        self.last_output_time = 0.0
        # The last step, until its drafts come with what they took.
        self.priced_step: values.StepRecord | None = None

    def _make_planner(self, is_vllms_speculator: bool) -> Planner:
        config, settings, needs = self.vllm_config, self.vllm_config.speculative_config, self.needs
        groups = {
            index: group
            for index, group in enumerate(self.kv_cache_config.kv_cache_groups)
            if any(name.startswith(DRAFT_LAYERS) for name in group.layer_names)
        }
        # Catching up writes to a request's earlier blocks. A sliding window has given those to
        # other requests, and a KV connector may have saved them as complete.
        keeps_blocks = all(group.manager_cls is FullAttentionManager for group in groups.values())
        may_fall_behind = spec.is_adaptive(config) and keeps_blocks and self.connector is None
        setup = values.Setup(
            widths=spec.widths(config),
            has_kv_cache=needs.kv_cache,
            catches_up=needs.catches_up and may_fall_behind,
            shares_blocks=self.cache_config.enable_prefix_caching or self.connector is not None,
            context_len=getattr(settings.speculator_config, "draft_context_len", None),
            queues_work=not traits.of_platform().is_synchronous,
            graph_rows=max((n * rows for n, rows in graph_sizes.of_target(config)), default=0),
            always_drafts_all=needs.always_drafts_all,
            trims=spec.trims(config),
            # Volley's own drafters join no data-parallel collective.
            drafts_in_lockstep=is_vllms_speculator and ranks.share_experts(settings),
        )
        group_ids = list(groups)

        def block_ids(request_id: str, group: int, part: slice) -> list[int]:
            blocks = self.kv_cache_manager.get_blocks(request_id).blocks[group_ids[group]]
            return [block.block_id for block in blocks[part]]

        return Planner(setup, DraftKV([group.block_size for group in groups.values()], block_ids))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            if request.spec_token_ids:
                length = self.draft_lengths.get(request.request_id, 0)
                request.spec_token_ids = request.spec_token_ids[:length]
        with self._padding_arrivals():
            return super().schedule(*args, **kwargs)

    @contextlib.contextmanager
    def _padding_arrivals(self) -> Iterator[None]:
        """Within it, vLLM pads a request that arrives with one token left to the batch's K.

        On a decode instance every request arrives so, and would take the batch out of its graph.
        """
        if not (self.pads_arrivals and self.latest_k) or self.scoring_prompts:
            yield
            return
        settings = self.num_spec_tokens, self.dynamic_sd_lookup
        self.num_spec_tokens, self.dynamic_sd_lookup = self.latest_k, None
        try:
            yield
        finally:
            self.num_spec_tokens, self.dynamic_sd_lookup = settings

    def add_request(self, request: Request) -> None:
        if getattr(request.sampling_params, "prompt_logprobs", None) is not None:
            self.scoring_prompts.add(request.request_id)
        super().add_request(request)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.num_scheduled_tokens:
            plan = self.planner.plan(self._describe(scheduler_output))
            if self.answers:
                plan = self.answers.add_to(plan, self.requests)
            self.draft_lengths.update(plan.lengths, **dict.fromkeys(plan.padded, plan.num_drafts))
            scheduler_output.num_spec_tokens_to_schedule = self.latest_k = plan.num_drafts
            transport.attach_plan(scheduler_output, plan)
        super()._update_after_schedule(scheduler_output)

    def _describe(self, output: SchedulerOutput) -> values.Batch:
        new = {request.req_id for request in output.scheduled_new_reqs}  # Or resumed.
        requests = [
            values.Request(
                id=name,
                begin=request.num_computed_tokens,
                num_rows=num_rows,
                num_scored=len(output.scheduled_spec_decode_tokens.get(name, ())),
                length=request.num_tokens,
                num_generated=request.num_output_tokens,
                max_tokens=request.max_tokens,
                switched_off=switched_off(request.sampling_params),
                is_new=name in new,
            )
            for name, num_rows in output.num_scheduled_tokens.items()
            for request in [self.requests[name]]
        ]
        # Requests that wait behind an unfinished prompt will join as soon as it is done.
        last = requests[-1]
        num_waiting = len(self.waiting) if last.begin + last.num_rows < last.length else 0
        load = min(len(self.running) + num_waiting, self.max_num_running_reqs)
        return values.Batch(
            requests,
            fixed_k=output.num_spec_tokens_to_schedule,
            num_joining=max(load - len(requests), 0),
            uses_drafts=not output.skip_drafts,
            block_copies=output.kv_cache_block_copies or (),
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if scheduler_output.num_scheduled_tokens:
            record = self._record(scheduler_output, model_runner_output)
            if record.plan.prices:
                self.priced_step = record
            else:
                self.planner.observe(record)
            if self.planner.tally.acceptance_is_near_zero:
                init_logger(logger.name).warning_once(
                    "The target accepts almost none of the drafts, so speculation is not helping. "
                    "Check that the drafter was made for this target; `volley bench` compares them."
                )
        return super().update_from_output(scheduler_output, model_runner_output)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        if record := self.priced_step:
            self.priced_step = None
            self.planner.observe(record._replace(drafting=draft_token_ids.done))
        super().update_draft_token_ids(draft_token_ids)

    def _record(self, step: SchedulerOutput, output: ModelRunnerOutput) -> values.StepRecord:
        plan, planned_time = transport.plan_of(step)
        start, self.last_output_time = max(planned_time, self.last_output_time), time.perf_counter()
        drafts = step.scheduled_spec_decode_tokens
        verdicts = {
            name: (len(drafts[name]), len(tokens) - 1)
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False)
            if tokens and name in drafts
        }
        seconds = self.last_output_time - start
        return values.StepRecord(plan, seconds, verdicts)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        # Only the server sees a stop string, and it ends that request with an abort.
        has_stop_strings = bool(request.sampling_params and request.sampling_params.stop)
        is_aborted = request.status == RequestStatus.FINISHED_ABORTED and not has_stop_strings
        self.planner.finish(request.request_id, None if is_aborted else request.num_output_tokens)
        self.draft_lengths.pop(request.request_id, None)
        self.scoring_prompts.discard(request.request_id)
        if self.answers and not is_aborted:
            self.answers.finish(request)
        return super()._free_request(request, *args, **kwargs)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        """A request whose rows were blank had no drafts, and is not counted."""
        if not num_draft_tokens:
            return spec_decoding_stats
        return super().make_spec_decoding_stats(
            spec_decoding_stats, num_draft_tokens, *args, **kwargs
        )

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) and in_use(self.vllm_config):
            planner = self.planner
            undrafted = planner.tally.take_undrafted()
            transport.attach_metrics(stats, planner.current_k, planner.gain, undrafted)
        return stats


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
