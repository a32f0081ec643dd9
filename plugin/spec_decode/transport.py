"""What travels between vLLM's processes in places that were not made for it.

vLLM gives a plugin no field of its own. So a step's plan goes to the workers as an added attribute
of the scheduler's output, and the drafts' lengths and cost come back on the runner's list of ids.
Metrics go to the server among the counts of LoRA adapters, in thousandths, and are taken out again
before vLLM reads those.
"""

import time
from collections.abc import Mapping
from typing import Any

from .values import REASONS, DraftPlan, Drafts

NUM_DRAFTS, GAIN = "vllm:volley_num_drafts", "vllm:volley_estimated_gain"
GAUGES = {
    NUM_DRAFTS: "K, the most draft tokens that a request gets in a step at this concurrency.",
    GAIN: "Estimated decoding speed at the present concurrency, over that of plain decoding.",
}
UNDRAFTED = "vllm:volley_undrafted_requests"
UNDRAFTED_MEANING = "Requests that ended without a single draft verified, by reason."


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
    stats: Any, num_drafts: int, gain: float | None, undrafted: Mapping[str, int]
) -> None:
    values = {NUM_DRAFTS: num_drafts, GAIN: gain}
    values |= {f"{UNDRAFTED}:{reason}": count for reason, count in undrafted.items()}
    for name, value in values.items():
        if value is not None:
            stats.waiting_lora_adapters[name] = round(1000 * value)


def detach_metrics(stats: Any) -> tuple[dict[str, float], dict[str, float]]:
    """The gauges by name, and the new undrafted requests by reason."""
    counts = stats.waiting_lora_adapters

    def take(names: Mapping[str, str]) -> dict[str, float]:
        return {key: counts.pop(name) / 1000 for key, name in names.items() if name in counts}

    return take({it: it for it in GAUGES}), take({it: f"{UNDRAFTED}:{it}" for it in REASONS})
