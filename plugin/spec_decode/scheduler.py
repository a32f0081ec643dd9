"""Decides which requests get drafts, in the engine's process."""

from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .options import switched_off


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

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            if request.spec_token_ids and not self._takes_drafts(request):
                request.spec_token_ids = []
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        scheduled = (self.requests[name] for name in scheduler_output.num_scheduled_tokens)
        if not any(map(self._takes_drafts, scheduled)):
            scheduler_output.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(scheduler_output)

    def _takes_drafts(self, request: Request) -> bool:
        if self.draft_context_len is not None and request.num_tokens > self.draft_context_len:
            return False
        return not switched_off(request.sampling_params)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
