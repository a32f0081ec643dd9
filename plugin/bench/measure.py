"""Runs the prompts through one engine, with speculation off and on in turn.

A request whose switch is off skips drafting, so one copy of the target serves both sides.
"""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..conversations import Conversation, tokenize
from . import verdict

# How many steps are timed part by part. More would steady the shares, and lengthen the run.
SPLIT_STEPS = 6


class Prompt(list[int]):
    """Its tokens, with what its record says of the answer."""

    prediction: Any = None
    structured_outputs: Any = None


class Reply(NamedTuple):
    tokens: list[int]
    # When its first and last tokens came, counted from when its batch was sent.
    first_seconds: float
    last_seconds: float
    # The engine steps in which it got tokens.
    num_steps: int


class Engine:
    def __init__(self, target: str, spec: dict[str, Any], **arguments: Any) -> None:
        from vllm import LLM

        self.llm = LLM(
            target,
            speculative_config=dict(spec),
            disable_log_stats=False,
            worker_extension_cls=f"{__package__}.timers.Timers",
            **{"use_tqdm_on_load": False} | arguments,
        )
        self.core, self.names = self.llm.llm_engine, map(str, itertools.count())

    def tokenize(self, conversations: list[Conversation]) -> list[list[int]]:
        return [tokenize(self.llm.get_tokenizer(), messages) for messages in conversations]

    def run(self, prompts: list[list[int]], max_tokens: int, switch: str) -> list[Reply]:
        started = time.perf_counter()
        replies: dict[str, Any] = dict.fromkeys(self._send(prompts, max_tokens, switch))
        while self.core.has_unfinished_requests():
            for result in self.core.step():
                now, before = time.perf_counter() - started, replies[result.request_id]
                first, steps = (before.first_seconds, before.num_steps) if before else (now, 0)
                tokens = result.outputs[0].token_ids
                replies[result.request_id] = Reply(tokens, first, now, steps + 1)
        return list(replies.values())

    def accepted(self) -> np.ndarray:
        """Totals so far, [2, K]: drafts verified at each position, and those accepted."""
        metrics, name = self.llm.get_metrics(), "vllm:spec_decode_num_{}_tokens_per_pos".format
        verified = [it.value for it in metrics if it.name == name("verified")]
        return np.array([verified, *(it.values for it in metrics if it.name == name("accepted"))])

    def split(self, prompt: list[int], concurrency: int) -> dict[str, float]:
        """The share of a decoding step that each part takes."""
        names = self._send([prompt] * concurrency, None, "on", ignore_eos=True)
        waiting = set(names)
        while waiting:  # Until every prompt has been read.
            waiting -= {result.request_id for result in self.core.step()}
        self.llm.collective_rpc("start_timers")
        started = time.perf_counter()
        for _ in range(SPLIT_STEPS):
            if self.core.has_unfinished_requests():
                self.core.step()
        total = time.perf_counter() - started
        parts, *_ = self.llm.collective_rpc("stop_timers")
        self.core.abort_request(names)
        shares = {name: seconds / total for name, seconds in parts.items()}
        return shares | {"other": max(0, 1 - sum(shares.values()))}

    def close(self) -> None:
        self.core.engine_core.shutdown()

    def _send(
        self, prompts: list[list[int]], max_tokens: int | None, switch: str, **settings: Any
    ) -> list[str]:
        from vllm import SamplingParams

        settings |= {"temperature": 0, "max_tokens": max_tokens}
        names = list(itertools.islice(self.names, len(prompts)))
        for name, prompt in zip(names, prompts, strict=True):
            own = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
            params = SamplingParams(
                extra_args={"volley": switch, "prediction": own.prediction},
                # A grammar would end an answer that must go on.
                structured_outputs=None if "ignore_eos" in settings else own.structured_outputs,
                **settings,
            )
            # Prompts recur, and with one salt a request would copy its own earlier answer.
            self.core.add_request(name, {"prompt_token_ids": list(own), "cache_salt": name}, params)
        return names


def batches(prompts: list[list[int]], size: int) -> Iterator[list[list[int]]]:
    """Every prompt, in full batches. Prompts repeat to fill the last, and to make enough rounds."""
    repeating = itertools.cycle(prompts)
    for _ in range(max(verdict.MIN_ROUNDS, math.ceil(len(prompts) / size))):
        yield list(itertools.islice(repeating, size))


def compare(
    engine: Engine, prompts: list[list[int]], concurrency: int, max_tokens: int
) -> dict[str, Any]:
    """One entry of a report's `loads`."""
    replies: dict[str, list[Reply]] = {"off": [], "on": []}
    rounds, before = [], engine.accepted()
    for turn, batch in enumerate(batches(prompts, concurrency)):
        work = {}
        for switch in ("on", "off") if turn % 2 else ("off", "on"):
            replies[switch] += (new := engine.run(batch, max_tokens, switch))
            work[switch] = verdict.Work(
                tokens=sum(len(reply.tokens) for reply in new),
                seconds=max(reply.last_seconds for reply in new),
                steps=max(reply.num_steps for reply in new),
            )
        rounds.append(verdict.Round(**work))
    verified, accepted = (engine.accepted() - before).tolist()
    pairs = zip(*replies.values(), strict=True)
    num_steps = sum(reply.num_steps - 1 for reply in replies["on"])
    return {
        "concurrency": concurrency,
        "off": _speeds(replies["off"], sum(it.off.seconds for it in rounds)),
        "on": _speeds(replies["on"], sum(it.on.seconds for it in rounds)),
        "gain": verdict.gain(rounds),
        "gain_interval": verdict.interval(rounds),
        "rounds": len(rounds),
        "drafts_scored": sum(verified),
        "gain_in_steps": verdict.gain(rounds, per="steps"),
        "steps": num_steps,
        "steps_drafted": verified[0],
        "verified": verified,
        "accepted": accepted,
        "verdict": verdict.judge(rounds, verified[0] / max(num_steps, 1)),
        "same_text": float(np.mean([ours.tokens == theirs.tokens for ours, theirs in pairs])),
        "acceptance": [a / n if n else None for a, n in zip(accepted, verified, strict=True)],
        "step_split": engine.split(min(prompts, key=len), concurrency),
    }


def _speeds(replies: list[Reply], seconds: float) -> dict[str, float]:
    num_tokens = sum(len(reply.tokens) for reply in replies)
    later_steps = sum(reply.num_steps - 1 for reply in replies)
    return {
        "tokens_per_second": num_tokens / seconds,
        "first_token_seconds": float(np.mean([reply.first_seconds for reply in replies])),
        "tokens_per_step": (num_tokens - len(replies)) / later_steps if later_steps else 1.0,
    }
