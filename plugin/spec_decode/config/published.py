"""Drafters that others have published. Each group is from its authors' own list.

A target is given by its name, without its publisher.
"""

from typing import NamedTuple


class Published(NamedTuple):
    target: str
    model: str
    kind: str
    source: str
    # In billions of parameters. A head is always small beside its target, and has 0.
    size: float = 0


def _listed(source: str, kind: str, drafters: dict[str, str]) -> list[Published]:
    return [Published(*row, kind, f"https://github.com/{source}") for row in drafters.items()]


def _named(pattern: str, targets: str) -> dict[str, str]:
    return {target: pattern.format(target) for target in targets.split()}


PARALLEL_KINDS = "DFlash", "PARD-2", "PARD"
# Of several that suit a device as well, the first is taken.
FOR_A_TARGET = [
    *_listed(
        "z-lab/dflash",
        "DFlash",
        _named(
            "z-lab/{}-DFlash",
            "Qwen3.5-4B Qwen3.5-9B Qwen3.5-27B Qwen3.5-35B-A3B Qwen3.5-122B-A10B Qwen3.6-35B-A3B "
            "Qwen3-Coder-Next Kimi-K2.5 gpt-oss-20b gpt-oss-120b",
        )
        | _named("z-lab/{}-DFlash-b16", "Qwen3-4B Qwen3-8B")
        | {
            "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
            "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
        },
    ),
    *_listed(
        "vllm-project/speculators",
        "DFlash",
        _named(
            "RedHatAI/{}-speculator.dflash",
            "Qwen3-8B Qwen3-30B-A3B Qwen3-30B-A3B-Instruct-2507 gemma-4-31B-it",
        ),
    ),
    *_listed(
        "AMD-AGI/PARD",
        "PARD-2",
        _named("amd/PARD2-{}", "Qwen3-8B Qwen3-14B")
        | {"Llama-3.1-8B-Instruct": "amd/PARD2-Llama-3.1-8B"},
    ),
    *_listed(
        "vllm-project/speculators",
        "EAGLE-3",
        _named(
            "RedHatAI/{}-speculator.eagle3",
            "Llama-3.1-8B-Instruct Llama-3.3-70B-Instruct Qwen3-8B Qwen3-14B Qwen3-32B "
            "Qwen3-30B-A3B-Instruct-2507 Qwen3-235B-A22B Qwen3-235B-A22B-Instruct-2507 "
            "Qwen3-VL-235B-A22B-Instruct gpt-oss-20b gpt-oss-120b gemma-4-31B-it "
            "gemma-4-26B-A4B-it",
        ),
    ),
    *_listed(
        "SafeAILab/EAGLE",
        "EAGLE-3",
        _named("AngelSlim/{}_eagle3", "Qwen3-1.7B Qwen3-4B")
        | {
            "Qwen3-30B-A3B": "AngelSlim/Qwen3-a3B_eagle3",
            "Llama-3.1-8B-Instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
            "Llama-3.3-70B-Instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
            "DeepSeek-R1-Distill-Llama-8B": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
        },
    ),
]
# By a part of the target's name. PARD serves a whole family.
FOR_A_FAMILY = [
    Published(part, f"amd/PARD-{name}", "PARD", "https://github.com/AMD-AGI/PARD", size)
    for part, name, size in (
        ("DeepSeek-R1-Distill-Qwen-", "DeepSeek-R1-Distill-Qwen-1.5B", 1.8),
        ("Llama-3", "Llama-3.2-1B", 1.2),
        ("Qwen2.5-", "Qwen2.5-0.5B", 0.5),
        ("Qwen3-", "Qwen3-0.6B", 0.6),
    )
]
