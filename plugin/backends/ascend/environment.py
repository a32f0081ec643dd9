"""The variables that torch_npu's allocator, graph capture, HCCL and Triton read."""

import os
from collections.abc import Iterator

from ...runtime import logger
from ..base.limits import Limit

# torch_npu refuses to have both.
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
DEFAULTS = {
    # Collectives run on the vector cores, as in most of vllm-ascend's nightly runs. In a graph
    # they then take half as many streams.
    "HCCL_OP_EXPANSION_MODE": "AIV",
    # In seconds. Ranks connect at their first collective, which each reaches only after loading
    # its weights. HCCL's own 120 would end a start-up in which one rank is slow.
    "HCCL_CONNECT_TIMEOUT": "600",
    # Without this, triton-ascend refuses the sampler's grids, which pass 65,535 programs.
    "TRITON_ALL_BLOCKS_PARALLEL": "1",
}
# HCCL's default. vllm-ascend gives its other groups this much, whatever the variable says.
BUFFER_MB = 200
PREFIXES = "ASCEND_", "HCCL_", "TRITON_", "TASK_QUEUE_", "PYTORCH_"


def set_defaults() -> None:
    """Call it before the device is opened. What the user has set is kept, but for one size."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    if not any(name in os.environ for name in ALLOCATOR):
        # Fixed segments fragment, since the sizes of a step's tensors keep changing.
        os.environ[ALLOCATOR[0]] = "expandable_segments:True"
    if (size := os.environ.get("HCCL_BUFFSIZE", "")).isdecimal() and int(size) > BUFFER_MB:
        logger.info(
            "Using %d MB in place of HCCL_BUFFSIZE=%s, which every group of ranks would take from "
            "the KV cache. Only vllm-ascend's expert dispatch needs more.",
            BUFFER_MB,
            size,
        )
        os.environ["HCCL_BUFFSIZE"] = str(BUFFER_MB)


def conflicts(with_graphs: bool) -> Iterator[Limit]:
    """Settings on which torch_npu would raise, in some cases only after the weights have loaded."""
    yield (
        all(name in os.environ for name in ALLOCATOR),
        " together with ".join(ALLOCATOR),
        "Unset one of them",
    )
    yield (
        with_graphs and os.environ.get("TASK_QUEUE_ENABLE") == "2",
        "graphs under TASK_QUEUE_ENABLE=2",
        "Set it to 1, or add --enforce-eager",
    )
    option = "pin_memory_expandable_segments:True"
    for name in ALLOCATOR:
        yield (
            with_graphs and option in os.environ.get(name, "").replace(" ", ""),
            f"graphs under {option}",
            f"Remove it from {name}, or add --enforce-eager",
        )


def describe() -> str:
    """For the doctor's report."""
    names = sorted(name for name in os.environ if name.startswith(PREFIXES))
    return " ".join(f"{name}={os.environ[name]}" for name in names)
