"""Collects the target's greedy answers through vLLM."""

import json
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from .job import Job
from .progress import Progress


class Collected(NamedTuple):
    # By the prompt's number.
    answers: dict[int, list[int]]
    seconds: float


def load(job: Job) -> Collected:
    answers, seconds = {}, 0.0
    with suppress(FileNotFoundError):
        for line in (job.work / "answers.jsonl").read_text().splitlines():
            with suppress(ValueError):  # A kill can cut a line short.
                number, tokens, seconds = json.loads(line)
                answers[number] = tokens
    return Collected(answers, seconds)


def collect(job: Job, prompts: dict[int, list[int]], context_len: int) -> Collected:
    """The engine gets a process of its own, so that training has all the memory afterwards."""
    done = load(job)
    if done.seconds >= job.collecting_budget or prompts.keys() <= done.answers.keys():
        return done
    arguments = pickle.dumps((job, prompts, context_len, os.getpid()))
    if subprocess.run([sys.executable, "-P", "-m", __name__], input=arguments).returncode:
        raise ValueError(
            f"vLLM could not run {job.target}, for the reason above. `volley doctor {job.target}` "
            "may name the fix. The same command then resumes."
        )
    return load(job)


def _answer(job: Job, prompts: dict[int, list[int]], context_len: int, parent: int) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM, SamplingParams

    engine = LLM(
        job.target,
        max_model_len=min(context_len, max(map(len, prompts.values())) + job.max_tokens),
        tensor_parallel_size=job.tensor_parallel_size,
        use_tqdm_on_load=False,
    ).llm_engine
    answers, spent = load(job)
    waiting = [number for number in reversed(prompts) if number not in answers]
    params = SamplingParams(temperature=0, max_tokens=job.max_tokens, detokenize=False)
    # Enough to fill the device, and few enough that a kill loses little.
    at_once = 32 if engine.vllm_config.device_config.device_type == "cpu" else 256
    started, budget = time.monotonic() - spent, job.collecting_budget
    progress = Progress("Collecting answers")

    with (job.work / "answers.jsonl").open("a", buffering=1) as file:
        file.write("\n")
        while len(answers) < len(prompts) and spent < budget and os.getppid() == parent:
            for _ in range(min(len(waiting), at_once - engine.get_num_unfinished_requests())):
                number = waiting.pop()
                engine.add_request(str(number), {"prompt_token_ids": prompts[number]}, params)
            results = engine.step()
            spent = time.monotonic() - started
            for result in results:
                if result.finished or spent >= budget:  # The start of an answer teaches too.
                    number = int(result.request_id)
                    answers[number] = list(result.outputs[0].token_ids)
                    file.write(json.dumps([number, answers[number], spent]) + "\n")
            share = max(len(answers) / len(prompts), spent / budget)
            progress.show(share, spent, f"{len(answers)} of {len(prompts)}")
    engine.engine_core.shutdown()


if __name__ == "__main__":
    _answer(*pickle.load(sys.stdin.buffer))
