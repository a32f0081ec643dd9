"""Tells the planner about each step, and carries out its plan.

It calls `super` for all else, so it can come before any platform's scheduler among a class's bases.
"""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched import scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ...runtime import logger
from .. import traits, transport
from ..config import graph_sizes, kinds, own_tokens, ranks, spec
from ..config.options import switched_off
from ..values import DraftCost, DraftPlan, Drafts
from .expecting import Expecting
from .planning import values
from .planning.draft_kv import DraftKV
from .planning.planner import Planner

# vLLM names the layers of a language model that drafts with this prefix.
DRAFT_LAYERS = "draft_model"

# vllm-ascend binds this name to one of its own schedulers, which the others do not extend.
if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as Base
else:
    Base = object


def build(vllm_config: VllmConfig, **arguments: Any) -> "Scheduler":
    """vLLM calls this in place of a class. It extends the one that would otherwise schedule."""
    settings = copy.copy(vllm_config.scheduler_config)
    settings.scheduler_cls = vllm_config.speculative_config.volley_base_scheduler
    base = settings.get_scheduler_cls()
    if scheduler.__name__ not in (it.__module__ for it in base.__mro__):
        raise ValueError(
            f"Volley extends vLLM's Scheduler, and {base.__name__} is not a subclass of it. Drop "
            "--scheduler-cls or --speculative-config."
        )
    return type(base.__name__, (Scheduler, base), {})(vllm_config=vllm_config, **arguments)


class Scheduler(Expecting, Base):
    dynamic_sd_lookup: list[int] | None
    num_spec_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Without a table of K, vLLM pads a prompt's last token with K tokens that nothing drafted,
        # and returns those among the prompt's log-probabilities.
        has_table, transfer = bool(self.dynamic_sd_lookup), self.vllm_config.kv_transfer_config
        fixed = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        self.dynamic_sd_lookup = self.dynamic_sd_lookup or fixed
        # None for a method that vLLM serves itself.
        self.spec = spec.find(self.vllm_config.speculative_config)
        self.traits = traits.of_platform()
        self.planner = self._make_planner()
        is_decode_instance = transfer is not None and transfer.is_kv_consumer
        has_graphs = bool(self.planner.setup.graph_tokens)
        self.pads_arrivals = is_decode_instance and has_graphs and not has_table
        # The last plan, and the requests that want their prompts' log-probabilities.
        self.plan, self.scoring_prompts = DraftPlan(), set[str]()
        # How many of each request's drafts to verify, by the last step that included it.
        self.draft_lengths: dict[str, int] = {}
        self.last_output_time = 0.0

    def _make_planner(self) -> Planner:
        config, settings = self.vllm_config, self.vllm_config.speculative_config
        needs = (self.spec or kinds.VLLM_HEAD).needs
        groups = {
            index: group
            for index, group in enumerate(self.kv_cache_config.kv_cache_groups)
            if any(name.startswith(DRAFT_LAYERS) for name in group.layer_names)
        }
        # Catching up writes to a request's earlier blocks. A sliding window has given those to
        # other requests, and a KV connector may have saved them as complete.
        keeps_blocks = all(group.manager_cls is FullAttentionManager for group in groups.values())
        may_fall_behind = spec.is_adaptive(config) and keeps_blocks and self.connector is None
        catches_up = needs.catches_up and may_fall_behind
        setup = values.Setup(
            k_values=spec.k_values(config),
            needs=needs,
            catches_up=catches_up,
            # An accelerator copies a step's tokens to the host while it drafts.
            puts_off_prompts=catches_up and self.traits.is_synchronous,
            shares_blocks=self.cache_config.enable_prefix_caching or self.connector is not None,
            context_len=getattr(settings.speculator_config, "draft_context_len", None),
            graph_tokens=max((n * each for n, each in graph_sizes.of_target(config)), default=0),
            # Async scheduling takes a step's drafts before it could know their lengths.
            trims=bool(self.spec and self.spec.trims)
            and not self.scheduler_config.async_scheduling,
            drafts_in_lockstep=needs.joins_collectives and ranks.share_experts(settings),
            # N-grams on the device are worth their time only where the sources are a step behind.
            has_only_sources=bool(self.spec and not self.spec.has_weights)
            and spec.is_adaptive(config)
            and not self.scheduler_config.async_scheduling,
        )
        group_ids = list(groups)
        for index in group_ids if self.spec and self.spec.has_own_positions else ():
            self._add_draft_positions(self.kv_cache_manager.coordinator.single_type_managers[index])

        def block_ids(request_id: str, group: int, part: slice) -> list[int]:
            blocks = self.kv_cache_manager.get_blocks(request_id).blocks[group_ids[group]]
            return [block.block_id for block in blocks[part]]

        return Planner(setup, DraftKV([group.block_size for group in groups.values()], block_ids))

    def _add_draft_positions(self, manager: Any) -> None:
        """vLLM gives all requests the same room to look ahead, and this drafter needs a share."""

        def with_room(method: Any, request_id: str, count: int, *args: Any, **kwargs: Any) -> Any:
            count = min(own_tokens.num_positions(count), self.max_model_len)
            return method(request_id, count, *args, **kwargs)

        manager.get_num_blocks_to_allocate = partial(with_room, manager.get_num_blocks_to_allocate)
        manager.allocate_new_blocks = partial(with_room, manager.allocate_new_blocks)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            if request.spec_token_ids:
                length = self.draft_lengths.get(request.request_id, 0)
                request.spec_token_ids = request.spec_token_ids[:length]
        with self._padding_arrivals(), self.laying_sources_over_drafts():
            return super().schedule(*args, **kwargs)

    @contextlib.contextmanager
    def _padding_arrivals(self) -> Iterator[None]:
        """Within it, vLLM pads a request that arrives with one token left to the batch's K.

        On a decode instance every request arrives so, and would take the batch out of its graph.
        """
        if not (self.pads_arrivals and self.plan.num_drafts) or self.scoring_prompts:
            yield
            return
        settings = self.num_spec_tokens, self.dynamic_sd_lookup
        self.num_spec_tokens, self.dynamic_sd_lookup = self.plan.num_drafts, None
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
            self.plan, scheduler_output.num_spec_tokens_to_schedule = plan, plan.num_drafts
            self._set_lengths(plan.lengths)
            transport.attach_plan(scheduler_output, plan)
        super()._update_after_schedule(scheduler_output)
        if self.use_pp:
            self._await_verdicts(scheduler_output)

    def _await_verdicts(self, step: SchedulerOutput) -> None:
        """Keeps a request out of a pipeline until its step is back, where its length must be exact.

        Without async scheduling, vLLM would send its drafts on their own.
        """
        needs_lengths = self.traits.is_synchronous or self.traits.needs_host_lengths
        if needs_lengths or not self.scheduler_config.async_scheduling:
            back = self.current_step + self.vllm_config.max_concurrent_batches
            for request in map(self.requests.__getitem__, step.num_scheduled_tokens):
                if not request.is_prefill_chunk:
                    request.next_decode_eligible_step = back

    def _set_lengths(self, lengths: Mapping[str, int]) -> None:
        self.draft_lengths.update(lengths, **dict.fromkeys(self.plan.padded, self.plan.num_drafts))

    def _describe(self, output: SchedulerOutput) -> values.Batch:
        new = {request.req_id for request in output.scheduled_new_reqs}  # Or resumed.
        verified = output.scheduled_spec_decode_tokens
        requests = [
            values.Request(
                id=name,
                begin=request.num_computed_tokens,
                num_tokens=num_tokens,
                num_verified=len(verified.get(name, ())),
                length=request.num_tokens,
                num_generated=request.num_output_tokens,
                max_tokens=request.max_tokens,
                switched_off=switched_off(request.sampling_params),
                is_new=name in new,
                need=self.needs.get(name, 1.0),
                adapter=request.lora_request.lora_name if request.lora_request else "",
            )
            for name, num_tokens in output.num_scheduled_tokens.items()
            for request in [self.requests[name]]
        ]
        # Requests that wait behind an unfinished prompt will join as soon as it is done.
        last = requests[-1]
        num_waiting = len(self.waiting) if last.begin + last.num_tokens < last.length else 0
        concurrency = min(len(self.running) + num_waiting, self.max_num_running_reqs)
        return values.Batch(
            requests,
            fixed_k=output.num_spec_tokens_to_schedule,
            num_joining=max(concurrency - len(requests), 0),
            uses_drafts=not output.skip_drafts,
            block_copies=output.kv_cache_block_copies or (),
            expected={name: it for name, it in self.expected.items() if name in verified},
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if scheduler_output.num_scheduled_tokens:
            record = self._record(scheduler_output, model_runner_output)
            self.planner.observe(record)
            if record.plan is self.plan:  # Otherwise its drafts have been scheduled already.
                self._set_lengths(record.drafts.lengths)
            # Text that does not repeat is no fault of a drafter that copies.
            if self.spec and self.spec.has_weights and self.planner.tally.acceptance_is_near_zero:
                init_logger(logger.name).warning_once(
                    "The target accepts almost none of the drafts, so speculation is not helping. "
                    "Check that the drafter was made for this target; `volley bench` compares them."
                )
        return super().update_from_output(scheduler_output, model_runner_output)

    def _record(self, step: SchedulerOutput, output: ModelRunnerOutput) -> values.StepRecord:
        plan, planned_time = transport.plan_of(step)
        start, self.last_output_time = max(planned_time, self.last_output_time), time.perf_counter()
        drafts = step.scheduled_spec_decode_tokens
        verdicts = {
            name: (len(drafts[name]), len(tokens) - 1)
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False)
            if tokens and name in drafts
        }
        made = transport.drafts_of(output) or Drafts(None, plan.lengths, DraftCost())
        seconds = made.seconds or self.last_output_time - start
        return values.StepRecord(plan, seconds, verdicts, made, not self.traits.is_synchronous)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        # Only the server sees a stop string, and it ends that request with an abort.
        has_stop_strings = bool(request.sampling_params and request.sampling_params.stop)
        is_aborted = request.status == RequestStatus.FINISHED_ABORTED and not has_stop_strings
        self.planner.finish(request.request_id, None if is_aborted else request.num_output_tokens)
        self.draft_lengths.pop(request.request_id, None)
        self.scoring_prompts.discard(request.request_id)
        if self.sources:
            self.sources.finish(request, is_aborted)
        return super()._free_request(request, *args, **kwargs)

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) and self.spec:
            planner = self.planner
            counts = planner.tally.take_undrafted(), *planner.tally.take_by_source()
            transport.attach_metrics(stats, planner.current_k, planner.gain, counts)
        return stats
