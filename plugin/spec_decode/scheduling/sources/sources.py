"""Asks each request's sources what they expect, and keeps the best guess."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vllm.v1.request import Request

from ...config import spec as draft_spec
from ...values import ANSWERS, GRAMMAR, PREDICTION, REPEATS
from . import grammar, prediction
from .answers import Answers
from .base import Rates, Source
from .passage import LENGTHS, Passage
from .text import Text

# Of the requests whose sources are on to nothing, so many search in a step, in turn. More would
# find a repeat sooner in a large batch, and hold up its steps.
SEARCHES = 16


class Guess(NamedTuple):
    source: str
    tokens: list[int]
    # Each token's chance of being right, if those before it are.
    rates: list[float]

    def worth(self) -> float:
        return sum(itertools.accumulate(self.rates, operator.mul))


NO_GUESS = Guess("", [], [])


class _Reading:
    """What is kept for one request."""

    def __init__(self, request: Request) -> None:
        self.text = Text(request.all_token_ids[: request.num_prompt_tokens])
        self.num_prompt_tokens = request.num_prompt_tokens
        self.sources: dict[str, Source] = {}
        self.guess, self.last_turn = NO_GUESS, 0


class Sources:
    def __init__(self, settings: Any, manager: Any) -> None:
        """settings: the speculative config. manager: vLLM's `StructuredOutputManager`."""
        self.settings, self.manager, found = settings, manager, draft_spec.of(settings)
        self.copies = found.options.copy_repeats or not found.has_weights
        first = dict.fromkeys((PREDICTION, REPEATS, ANSWERS), Passage.FIRST_RATES)
        first[GRAMMAR] = grammar.Forced.FIRST_RATES
        # For greedy requests, and for sampled ones, which stray more.
        self.pooled = [{name: Rates(it) for name, it in first.items()} for _ in range(2)]
        is_single = found.options.single_tenant
        is_kept = self.copies and bool(settings.suffix_decoding_max_cached_requests)
        self.answers = Answers(
            hasattr(settings, "volley_is_offline") if is_single is None else is_single,
            settings.suffix_decoding_corpus_tokens * is_kept,
        )
        self.readings: dict[str, _Reading] = {}
        self.turns = itertools.count(1)

    def finish(self, request: Request, is_aborted: bool) -> None:
        self.readings.pop(request.request_id, None)
        if not is_aborted:
            self.answers.add(request)

    def guesses(self, requests: Iterable[Request], most: int) -> Iterator[tuple[Request, Guess]]:
        """For what follows each request's known text, where there is one."""
        following, searching = list[tuple[Request, _Reading]](), list[tuple[Request, _Reading]]()
        for request in requests:
            reading = self.readings.get(request.request_id)
            # A prompt that is streamed in grows.
            if reading is None or reading.num_prompt_tokens != request.num_prompt_tokens:
                reading = self.readings[request.request_id] = self._begin(request)
            is_following = any(it.is_following for it in reading.sources.values())
            (following if is_following else searching).append((request, reading))
        searching.sort(key=lambda it: it[1].last_turn)
        for request, reading in following + searching[:SEARCHES]:
            reading.last_turn = next(self.turns)
            if new := request.all_token_ids[len(reading.text.tokens) :]:
                reading.text.tokens.extend(new)
                reading.guess = self._best(request, reading, len(new), most)
            if reading.guess.tokens:
                yield request, reading.guess

    def _pooled_for(self, request: Request) -> dict[str, Rates]:
        return self.pooled[request.sampling_params.temperature > 0]

    def _begin(self, request: Request) -> _Reading:
        reading, settings = _Reading(request), self.settings
        sources, pooled = reading.sources, self._pooled_for(request)
        if text := prediction.of_request(request.sampling_params):
            sources[PREDICTION] = Passage(pooled[PREDICTION], text).from_the_start()
        if request.use_structured_output:
            sources[GRAMMAR] = grammar.Forced(pooled[GRAMMAR], request, self.manager)
        if self.copies:
            lengths = settings.prompt_lookup_min or 1, settings.prompt_lookup_max or LENGTHS[-1]
            sources[REPEATS] = Passage(pooled[REPEATS], reading.text, *lengths)
        return reading

    def _best(self, request: Request, reading: _Reading, num_new: int, most: int) -> Guess:
        answers, passage = self.answers.seen_by(request), reading.sources.get(ANSWERS)
        if answers and answers is not getattr(passage, "source", None):
            longest = self.settings.suffix_decoding_max_tree_depth
            pooled = self._pooled_for(request)[ANSWERS]
            reading.sources[ANSWERS] = Passage(pooled, answers, 1, longest)
        if request.use_structured_output and not _has_long_rollback(request):
            most = min(most, self.settings.num_speculative_tokens - 1)
        allowed, guesses = functools.partial(grammar.num_allowed, self.manager, request), [NO_GUESS]
        for name, source in reading.sources.items() if most else ():
            rates = source.guess(reading.text.tokens, num_new, most)
            if rates and request.use_structured_output and name != GRAMMAR:
                rates = rates[: allowed(source.tokens)]
            guesses.append(Guess(name, source.tokens[: len(rates)], rates))
        return max(guesses, key=Guess.worth)


def _has_long_rollback(request: Request) -> bool:
    """vLLM lets a grammar of outlines' take back no more than K tokens."""
    return request.sampling_params.structured_outputs._backend != "outlines"
