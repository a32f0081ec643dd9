"""What travels between vLLM's processes in places that were not made for it.

vLLM gives a plugin no field of its own. So a step's plan goes to the workers as an added attribute
of the scheduler's output, and the drafts' lengths and cost come back on the runner's list of ids.
Metrics go to the server among the counts of LoRA adapters, in thousandths, and are taken out again
before vLLM reads those.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .values import REASONS, SOURCES, DraftPlan, Drafts

NUM_DRAFTS, GAIN = "vllm:volley_num_drafts", "vllm:volley_estimated_gain"
GAUGES = {
    NUM_DRAFTS: "K, the most draft tokens that a request gets in a step at this concurrency.",
    GAIN: "Estimated decoding speed at the present concurrency, over that of plain decoding.",
}


class Count(NamedTuple):
    meaning: str
    label: str
    values: Sequence[str]


COUNTERS = {
    "vllm:volley_undrafted_requests": Count(
        "Requests that ended without a single draft verified, by reason.", "reason", REASONS
    ),
    "vllm:volley_verified_tokens": Count(
        "Drafts that were verified, by source.", "source", SOURCES
    ),
    "vllm:volley_accepted_tokens": Count(
        "Drafts that were accepted, by source.", "source", SOURCES
    ),
}


def attach_plan(scheduler_output: Any, plan: DraftPlan) -> None:
    scheduler_output.volley_plan = plan, time.perf_counter()


def plan_of(scheduler_output: Any) -> tuple[DraftPlan, float]:
    """The plan, and when it was made. An output that vLLM made up for a dummy run has none."""
    return getattr(scheduler_output, "volley_plan", (DraftPlan(), 0.0))


class RequestIds(list[str]):
    """The runner's output takes no new attribute, but a list in it can."""

    drafts: Drafts


def attach_drafts(runner_output: Any, drafts: Drafts) -> None:
    """The runner's output is wrapped until its copy to the host ends, and again for checksums."""
    output = getattr(runner_output, "output", runner_output).model_runner_output
    output.req_ids = RequestIds(output.req_ids)
    output.req_ids.drafts = drafts._replace(tokens=None)


def drafts_of(runner_output: Any) -> Drafts | None:
    """Without their tokens. None where vLLM itself drafts."""
    return getattr(runner_output.req_ids, "drafts", None)


def attach_metrics(
    stats: Any, num_drafts: int, gain: float | None, counts: Sequence[Mapping[str, int]]
) -> None:
    """counts: what each of the COUNTERS has gained, by its label."""
    values = {NUM_DRAFTS: num_drafts, GAIN: gain}
    for name, new in zip(COUNTERS, counts, strict=True):
        values |= {f"{name}:{label}": count for label, count in new.items()}
    for name, value in values.items():
        if value is not None:
            stats.waiting_lora_adapters[name] = round(1000 * value)


def detach_metrics(stats: Any) -> tuple[dict[str, float], dict[tuple[str, str], float]]:
    """The gauges by name, and what the counters have gained, by name and label."""
    counts = stats.waiting_lora_adapters

    def take(names: Mapping[Any, str]) -> dict[Any, float]:
        return {key: counts.pop(name) / 1000 for key, name in names.items() if name in counts}

    labelled = {(name, it): f"{name}:{it}" for name in COUNTERS for it in COUNTERS[name].values}
    return take({it: it for it in GAUGES}), take(labelled)
