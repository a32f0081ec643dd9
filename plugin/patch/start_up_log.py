"""Keeps the start-up log to what a user can act on, and marks the lines about the drafter."""

import functools
import logging
import re
import warnings
from typing import Any

from .base import ALL_BACKENDS, Patch, Process

OWN_DEVICES = ("cpu", "ascend")


def _drop(
    name: str,
    module: str,
    pattern: str,
    backends: tuple[str, ...],
    why: str,
    process: Process = "any",
) -> Patch:
    """A patch that drops the lines of a module's logger that start with `pattern`."""

    def keep(record: logging.LogRecord) -> bool:
        return not re.match(pattern, record.getMessage())

    def add_filter(logger: logging.Logger) -> logging.Logger:
        logger.addFilter(keep)
        return logger

    return Patch(
        name=f"start_up_log.{name}",
        target=f"{module}:logger",
        parameters=None,
        backends=backends,
        why=why,
        remove_when="vLLM stops logging it, or lets a platform say that it does not apply.",
        replace=add_filter,
        process=process,
    )


SCHEDULER = _drop(
    "scheduler",
    "vllm.config.scheduler",
    "Using custom scheduler class vllm_volley",
    backends=ALL_BACKENDS,
    why="It warns of any scheduler but its own, in case the user chose it. Volley chose this one.",
)
METHOD = _drop(
    "method",
    "vllm.config.speculative",
    "Using custom speculative method '(volley|mlp_speculator)",
    backends=ALL_BACKENDS,
    why="It warns a plugin's author that the interface may change. Volley checks vLLM's version.",
)
MTP = _drop(
    "mtp",
    "vllm.v1.worker.gpu.spec_decode.mtp.config",
    "Enabling num_speculative_tokens > 1",
    backends=OWN_DEVICES,
    why="It warns that an MTP head's later drafts may be poor. The planner measures that.",
)
INDUCTOR = _drop(
    "inductor",
    "vllm.config.vllm",
    "Inductor compilation was disabled by user settings",
    backends=OWN_DEVICES,
    why="It blames the user's settings, but these backends never compile.",
)
STEP_SIZE = _drop(
    "step_size",
    "vllm.config.vllm",
    "max_num_scheduled_tokens is set to .* suboptimal performance",
    backends=OWN_DEVICES,
    why="Under speculation it warns of any step below 8,192 tokens, its own default included.",
)
PINNED_MEMORY = _drop(
    "pinning",
    "vllm.v1.worker.gpu.buffer_utils",
    "Pinned host memory is not available",
    backends=("cpu",),
    why="Pinned memory speeds up copies to a device, and there is none.",
    process="worker",
)
DELTA_NET = _drop(
    "delta_net",
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
    "Using .* GDN prefill kernel|GDN spec decode kernel",
    backends=OWN_DEVICES,
    why="It names CUDA's kernels, which these backends replace.",
    process="worker",
)
LAYER_TABLE = _drop(
    "layer_table",
    "vllm.model_executor.model_loader.utils",
    r"(?s)Backends selected for .*\| unquantized[^\n]*lm_head",
    backends=("cpu",),
    why="It calls the LM head unquantized, before the CPU backend has packed or rounded it.",
    process="worker",
)
DOWNCASTING = _drop(
    "downcasting",
    "vllm.model_executor.models.utils",
    r"Attempted to load weight \S+ with dtype torch.float32 into .* torch.b?float16",
    backends=OWN_DEVICES,
    why="It says that it runs a float32 checkpoint in 16 bits, and then warns of each weight.",
    process="worker",
)


def _without_deprecations(scan: Any) -> Any:
    @functools.wraps(scan)
    def quiet_scan(replacements: Any) -> None:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            scan(replacements)

    return quiet_scan


DEPRECATIONS = Patch(
    name="start_up_log.deprecations",
    target="vllm.triton_utils.dispatcher:_rebind_impls",
    parameters=("replacements",),
    backends=OWN_DEVICES,
    why="To replace kernels it reads every global of every module, torch's deprecated ones too.",
    remove_when="It skips them, or torch.distributed.reduce_op is gone.",
    replace=_without_deprecations,
)


def _label(record: logging.LogRecord) -> bool:
    record.msg = f"Drafter: {record.msg}"
    return True


def _with_label(configure: Any) -> Any:
    @functools.wraps(configure)
    def labelled(self: Any) -> Any:
        logger = logging.getLogger("vllm.config.model")
        logger.addFilter(_label)
        try:
            return configure(self)
        finally:
            logger.removeFilter(_label)

    return labelled


DRAFTER = Patch(
    name="start_up_log.drafter",
    target="vllm.config.speculative:SpeculativeConfig.__post_init__",
    parameters=("self",),
    backends=ALL_BACKENDS,
    why="It logs the drafter's architecture, dtype and length in the same words as the target's.",
    remove_when="Those lines name their model.",
    replace=_with_label,
)
