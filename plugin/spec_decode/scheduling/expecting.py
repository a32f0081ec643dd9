"""Gives requests their sources' tokens as drafts, in the step that is about to be scheduled."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output.utils import allocate_token_bitmask

from .. import transport
from ..config import spec
from ..config.options import switched_off
from ..values import LONGEST_DRAFT, Expected
from .planning.planner import Planner
from .planning.values import Offer
from .sources import grammar
from .sources.sources import Guess, Sources

# So many requests may always have long drafts. More may if they take no more logits than a full
# batch does at K.
LONG_REQUESTS = 4


class Expecting:
    """A part of the scheduler, which comes before vLLM's among its bases."""

    vllm_config: Any
    scheduler_config: Any
    structured_output_manager: Any
    running: list[Request]
    max_num_running_reqs: int
    max_num_scheduled_tokens: int
    planner: Planner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self.vllm_config.speculative_config
        found, self.sources = spec.find(settings), None
        if found and found.takes_sources:
            self.sources = Sources(settings, self.structured_output_manager)
        # The most drafts that the workers can verify for a request. They say if that is above K.
        self.reach = self.ceiling = self.vllm_config.num_speculative_tokens
        # For the step that is being scheduled, or else the last.
        self.expected: dict[str, Expected] = {}
        self.needs: dict[str, float] = {}

    @property
    def _vllm(self) -> Any:
        return super()

    @contextlib.contextmanager
    def laying_sources_over_drafts(self) -> Iterator[None]:
        """Within it, `spec_token_ids` holds them."""
        changed = self._lay_over() if self.sources else []
        laid = [request.spec_token_ids for request, _ in changed]
        yield
        for (request, drafts), tokens in zip(changed, laid, strict=True):
            # If it was left out of the step, the workers keep only the drafter's.
            if request.spec_token_ids is tokens:
                request.spec_token_ids = drafts

    def _lay_over(self) -> list[tuple[Request, list[int]]]:
        assert self.sources
        decoding = list(filter(_is_decoding, self.running))
        for request in filter(self._has_known_drafts, decoding):
            drafts = request.spec_token_ids
            count = grammar.num_allowed(self.structured_output_manager, request, drafts)
            request.spec_token_ids = drafts[:count]

        rows = max(self.max_num_running_reqs * (1 + self.ceiling), LONG_REQUESTS * (1 + self.reach))
        fits = len(self.running) * (1 + self.reach) <= min(rows, self.max_num_scheduled_tokens)
        most, is_async = (
            self.reach if fits else self.ceiling,
            self.scheduler_config.async_scheduling,
        )
        able = [it for it in decoding if not switched_off(it.sampling_params)]
        # A guess also covers the step in flight, and shows whether it will last for the next.
        guesses = list(self.sources.guesses(able, (1 + is_async) * (1 + most) + 1))
        offers = {it.request_id: self._offer(it, guess, most) for it, guess in guesses}
        lengths = {it.request_id: len(it.spec_token_ids) for it in decoding}
        context = sum(it.num_tokens for it in decoding) / max(len(decoding), 1)
        taken = self.planner.take_offers(offers, lengths, context)

        self.expected, self.needs, changed = {}, {}, []
        for request, (source, tokens, _) in guesses:
            if (name := request.request_id) not in taken:
                continue
            (count, self.needs[name]), drafts = taken[name], request.spec_token_ids
            tokens = tokens[: request.num_output_placeholders + count]
            last = request.num_tokens - 1
            self.expected[name] = Expected(source, [request.all_token_ids[last], *tokens], last)
            changed.append((request, drafts))
            if not self._has_known_drafts(request):
                request.spec_token_ids = [-1] * max(count, len(drafts))
            elif drafts[:count] != tokens:  # Otherwise the drafter has gone on from them.
                request.spec_token_ids = tokens
        return changed

    def _has_known_drafts(self, request: Request) -> bool:
        """The scheduler sees the tokens only for a grammar, and only if it does not run ahead."""
        return request.use_structured_output and not self.scheduler_config.async_scheduling

    def _offer(self, request: Request, guess: Guess, most: int) -> Offer:
        # How far the steps in flight are expected to take the text.
        lag = request.num_output_placeholders
        if lag and request.request_id not in self.expected:
            lag = 1 + round(self.planner.accepted[min(lag - 1, self.ceiling)])
        left = request.max_tokens - request.num_output_tokens - lag - 1
        drafts = request.spec_token_ids if self._has_known_drafts(request) else ()
        pairs = enumerate(zip(drafts, guess.tokens, strict=False))
        num_agreed = next((it for it, (a, b) in pairs if a != b), len(drafts))
        is_reached = math.prod(guess.rates[:lag])
        return Offer(guess.rates[lag:], max(min(most, left), 0), is_reached, num_agreed)

    # What follows makes room in vLLM for a draft that is longer than K.

    def add_request(self, request: Request) -> None:
        self._vllm.add_request(request)
        if self.sources and request.spec_decode_metrics is not None:
            most = max(self.ceiling, LONGEST_DRAFT)
            request.spec_decode_metrics = RequestSpecDecodeMetrics.new(most)

    def get_grammar_bitmask(self, step: SchedulerOutput) -> Any:
        """vLLM gives each request K + 1 masks. The workers tell how many from their total."""
        longest = max(map(len, step.scheduled_spec_decode_tokens.values()), default=0)
        if longest <= self.ceiling or not step.has_structured_output_requests:
            return self._vllm.get_grammar_bitmask(step)
        manager = self.structured_output_manager
        self.structured_output_manager = wide = copy.copy(manager)
        wide.vllm_config = config = copy.copy(manager.vllm_config)
        config.speculative_config = copy.copy(config.speculative_config)
        config.speculative_config.num_speculative_tokens = self.reach
        rows = len(step.num_scheduled_tokens) * (1 + self.reach)
        wide._grammar_bitmask = allocate_token_bitmask(rows, config.model_config.get_vocab_size())
        try:
            return self._vllm.get_grammar_bitmask(step)
        finally:
            self.structured_output_manager = manager

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        """The runner has counted the drafter's drafts."""
        if drafts := transport.drafts_of(output):
            self.reach = drafts.reach
        expected = transport.plan_of(step)[0].expected
        for counts in output.num_drafted_tokens_per_req, output.num_verified_tokens_per_req:
            for index, name in enumerate(output.req_ids) if expected and counts else ():
                if name in expected:
                    counts[index] = len(step.scheduled_spec_decode_tokens[name])
        return self._vllm.update_from_output(step, output)

    def make_spec_decoding_stats(
        self, stats: Any, num_draft_tokens: int, num_accepted_tokens: int, num_verified_tokens: int
    ) -> Any:
        """vLLM counts K positions. The drafts past those add only to its totals."""
        if not num_draft_tokens:  # They were blanks.
            return stats
        counts = num_draft_tokens, num_accepted_tokens, num_verified_tokens
        within = (min(it, self.ceiling) for it in counts)
        if stats := self._vllm.make_spec_decoding_stats(stats, *within):
            drafted, accepted, verified = (max(it - self.ceiling, 0) for it in counts)
            stats.num_draft_tokens += drafted
            stats.num_accepted_tokens += accepted
            stats.num_verified_tokens += verified
        return stats


def _is_decoding(request: Request) -> bool:
    """Whether all but its newest token have been computed, or are in flight."""
    length = request.num_tokens + request.num_output_placeholders
    return length > request.num_prompt_tokens and request.num_computed_tokens == length - 1
