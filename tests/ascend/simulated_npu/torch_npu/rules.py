"""Where the simulated NPU's rules come from. Each refusal names its source.

OP_PLUGIN is torch_npu's C++ (Ascend/op-plugin, op_plugin/ops/opapi). It checks words and ranks, and
passes the rest on to CANN, whose C++ is in ops-transformer. Where neither shows a rule, it comes
from vllm-ascend 0.35.0rc1, which runs on NPUs, and last from torch_npu's docs.
"""

OP_PLUGIN, CANN, VLLM_ASCEND, DOCS = "op-plugin", "ops-transformer", "vllm-ascend", "torch_npu docs"

# The messages of the rules in torch_npu itself. `replay_calls.py` finds each in its real library.
MESSAGES = {
    "layout": "layout only support BSH, BSND, TND",
    "query rank": "query's dim should be consistent with that of Layout",
    "cache rank": "when Page Attention enabled, value's dim should be 3/4/5",
    "rotary mode": "rotary_mode only support half or interleave",
    "group type": "The group type must be -1, 0 or 2",
    "split item": "which should only be one of 0/1/2/3",
    "routing rank": "The expert_idx should be",
    "expert range": "The length of list active_expert_range should be",
    "task queue": "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture",
    "pinned segments": "ACLGraph capture is not supported when pin_memory_expandable_segments=True",
}


def rules_of(project, place):
    """A function that raises, naming this source, unless a rule holds."""

    def require(holds, rule):
        if not holds:
            raise RuntimeError(f"{MESSAGES.get(rule, rule)} ({project}: {place})")

    return require


def emulated(holds, what):
    """For what the device takes, but the simulated NPU cannot compute."""
    if not holds:
        raise NotImplementedError(f"The simulated NPU emulates only {what}")
