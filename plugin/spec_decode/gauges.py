"""Volley's metrics, and how they get from the engine's process to the server's.

The host's statistics have no field for a plugin. These ride in thousandths among the counts of
LoRA adapters, and are taken out again before the host reads those.
"""

from typing import Any

NUM_DRAFTS, GAIN = "vllm:volley_num_drafts", "vllm:volley_estimated_gain"
MEANINGS = {
    NUM_DRAFTS: "K, the draft tokens a step under the present load.",
    GAIN: "Estimated decoding speed under the present load, over that of plain decoding.",
}


def attach(stats: Any, num_drafts: int, gain: float | None) -> None:
    stats.waiting_lora_adapters[NUM_DRAFTS] = 1000 * num_drafts
    if gain is not None:
        stats.waiting_lora_adapters[GAIN] = round(1000 * gain)


def detach(stats: Any) -> dict[str, float]:
    counts = stats.waiting_lora_adapters
    return {name: counts.pop(name) / 1000 for name in MEANINGS if name in counts}
