"""Collects the target's greedy answers through vLLM, and keeps them in the job's folder."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from ..disk import write_whole
from .job import Job
from .progress import Progress

# Requests in the engine at a time. More fill the device better, and SIGKILL loses more of them.
AT_ONCE_ON_CPU, AT_ONCE = 32, 256


class Request(NamedTuple):
    # The prompt's place among those that the data leaves unanswered.
    number: int
    tokens: list[int]
    max_tokens: int


class Update(NamedTuple):
    """What one engine step added to one answer."""

    number: int
    new_tokens: list[int]
    finished: bool


class Collected(NamedTuple):
    # By the prompt's number.
    answers: dict[int, list[int]]
    seconds: float


# Runs `generate` on some requests, for as long as the context lasts.
StartTarget = Callable[[list[Request]], AbstractContextManager[Iterator[list[Update]]]]


def load(job: Job) -> Collected:
    answers, seconds = {}, 0.0
    with suppress(FileNotFoundError):
        for line in job.answers_file.read_text().splitlines():
            with suppress(ValueError):  # A kill or a full disk can cut a line short.
                number, tokens, seconds = json.loads(line)
                answers[number] = tokens
    return Collected(answers, seconds)


def collect(
    job: Job, prompts: dict[int, list[int]], context_len: int, start_target: StartTarget
) -> Collected:
    """Goes on from the answers, whole and begun, that an earlier run left."""
    answers, spent = load(job)
    begun: dict[int, list[int]] = {}
    with suppress(FileNotFoundError):
        pairs, seconds = json.loads(job.begun_file.read_text())
        begun, spent = {n: tokens for n, tokens in pairs if n not in answers}, max(spent, seconds)
    requests = []
    for number in (number for number in prompts if number not in answers):
        tokens = prompts[number] + begun.get(number, [])
        end = min(len(prompts[number]) + job.max_tokens, context_len)
        if len(tokens) < end:  # A resumed run may have been given a shorter context.
            requests.append(Request(number, tokens, end - len(tokens)))

    if requests and spent < job.collecting_budget:
        with start_target(requests) as steps, job.answers_file.open("a", buffering=1) as file:
            next(steps)  # Loading the target is not counted.
            started = time.monotonic() - spent
            file.write("\n")  # Ends a line that was cut short.
            try:
                with Progress("Collecting answers") as progress:
                    for updates in steps:
                        spent = time.monotonic() - started
                        for number, new_tokens, finished in updates:
                            tokens = begun.pop(number, []) + new_tokens
                            (answers if finished else begun)[number] = tokens
                            if finished:
                                file.write(json.dumps([number, tokens, spent]) + "\n")
                        share = max(len(answers) / len(prompts), spent / job.collecting_budget)
                        progress.show(share, f"{len(answers)} of {len(prompts)}")
                        if spent >= job.collecting_budget:
                            break
            finally:
                write_whole(job.begun_file, json.dumps([list(begun.items()), spent]).encode())
    return Collected(answers | begun, spent)  # The start of an answer is worth training on too.


def generate(
    target: str, arguments: dict[str, Any], requests: list[Request]
) -> Iterator[list[Update]]:
    """Yields once when the target has loaded, and then after each step."""
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine = LLM(target, **{"use_tqdm_on_load": False} | arguments).llm_engine
    at_once = AT_ONCE_ON_CPU if engine.vllm_config.device_config.device_type == "cpu" else AT_ONCE
    settings = {"temperature": 0, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
    waiting = requests[::-1]
    try:
        yield []
        while waiting or engine.has_unfinished_requests():
            while waiting and engine.get_num_unfinished_requests() < at_once:
                number, tokens, max_tokens = waiting.pop()
                params = SamplingParams(max_tokens=max_tokens, **settings)
                engine.add_request(str(number), {"prompt_token_ids": tokens}, params)
            yield [
                Update(int(result.request_id), list(result.outputs[0].token_ids), result.finished)
                for result in engine.step()
            ]
    finally:
        engine.engine_core.shutdown()
