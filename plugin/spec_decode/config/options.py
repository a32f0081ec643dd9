"""`speculator_options`, and the switch that one request may carry."""

from __future__ import annotations

import difflib
import json
from typing import Annotated, Any, Literal

import pydantic
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger

from ...runtime import logger
from .. import traits
from . import ranks

POSTERIOR = ("posterior_threshold", "posterior_alpha")
Probability = Annotated[float, pydantic.Field(strict=True, ge=0, le=1)]


class Options(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The user's options, checked and with defaults filled in."""

    acceptance: Literal["exact", "rejection", "typical"]
    adaptive: bool
    draft_weights: str
    posterior_threshold: Probability = 0.09
    posterior_alpha: Probability = 0.3
    copy_repeats: bool = True
    target_features: bool = True
    # By default, an offline engine has a single tenant and a server has not.
    single_tenant: pydantic.StrictBool | None = None

    @classmethod
    def parse(cls, spec: Any, given: dict[str, Any]) -> Options:
        choices = _choices(traits.of_platform())
        defaults = {name: values[0] for name, values in choices.items()}
        try:
            options = cls(**defaults | given)
        except pydantic.ValidationError as error:
            raise ValueError(_explain(error.errors()[0])) from None
        for name, values in choices.items():
            if (value := getattr(options, name)) not in values:
                raise ValueError(
                    f"speculator_options: '{name}' cannot be {value!r} on this backend. "
                    f"Set it to one of: {', '.join(map(json.dumps, values))}."
                )
        if options.acceptance != "typical" and (stray := given.keys() & POSTERIOR):
            raise ValueError(
                f"speculator_options: '{min(stray)}' belongs to typical acceptance. "
                'Add "acceptance": "typical", or remove it.'
            )
        if options.acceptance != "rejection" and (setting := vllm_rule_setting(spec)):
            raise ValueError(
                f"{setting} belongs to vLLM's own rule, not to {options.acceptance} acceptance. "
                'Remove it, or set "acceptance": "rejection" in speculator_options.'
            )
        conflict = _needs_a_fixed_length(spec)
        if conflict and options.adaptive and "adaptive" in given:
            raise ValueError(f'"adaptive" cannot be true with {conflict}. Remove one of them.')
        # Under the other rules, a seed's text would depend on the clock. And an MTP head's later
        # modules mend their KV only for drafts that were verified, so a shorter K spoils it.
        prefers_fixed = options.acceptance != "exact" or spec.use_multi_module_mtp()
        is_fixed = conflict or (prefers_fixed and "adaptive" not in given)
        if envs.VLLM_BATCH_INVARIANT and options.adaptive and not is_fixed:
            init_logger(logger.name).warning_once(
                "K is fixed, because VLLM_BATCH_INVARIANT is set and an adaptive K follows the "
                'clock. Set "adaptive": false in speculator_options, or unset the variable.'
            )
            is_fixed = True
        return options.model_copy(update={"adaptive": False}) if is_fixed else options

    @property
    def copies_repeats(self) -> bool:
        """Under the other rules, what is drafted decides the text."""
        return self.copy_repeats and self.acceptance == "exact"


def _choices(device: traits.DeviceTraits) -> dict[str, tuple[Any, ...]]:
    """The options whose values depend on the backend, each with its default first."""
    ours = device.has_volley_engine
    return {
        "acceptance": ("exact", "rejection", "typical") if ours else ("rejection",),
        "adaptive": (True, False) if ours else (False,),
        "draft_weights": device.draft_weights,
    }


def _explain(error: Any) -> str:
    name, known = error["loc"][0], list(Options.model_fields)
    if name in known:
        return f"speculator_options: '{name}' cannot be {error['input']!r}. {error['msg']}."
    hint = "".join(f"Did you mean '{it}'? " for it in difflib.get_close_matches(name, known, n=1))
    return f"speculator_options has no option '{name}'. {hint}The options are: {', '.join(known)}."


def vllm_rule_setting(spec: Any) -> str | None:
    """A setting in use that only vLLM's own acceptance rule follows."""
    if spec.rejection_sample_method != "standard":
        return "rejection_sample_method"
    return "--enable-trace-replay" if spec.target_model_config.enable_trace_replay else None


def refuse_unsupported(spec: Any) -> None:
    """vLLM's settings for drafting that Volley cannot follow. Its own heads can take two more."""
    remove, is_own = "Remove it from the speculative config", spec.custom_method is not None
    for in_use, what, fix in (
        (is_own and spec.draft_sample_method != "greedy", "draft_sample_method", remove),
        (is_own and spec.enable_adaptive_verification, "enable_adaptive_verification", remove),
        # Drafts share the target's temperature, as they do its noise.
        (
            getattr(spec, "draft_temperature_scale", None) is not None,
            "draft_temperature_scale",
            remove,
        ),
        (spec.use_local_argmax_reduction, "use_local_argmax_reduction", remove),
        (
            spec.target_parallel_config.enable_batch_sharded_sampling,
            "batch-sharded sampling",
            "Drop --enable-batch-sharded-sampling",
        ),
    ):
        if in_use:
            raise ValueError(f"The volley method does not support {what}. {fix}.")


def _needs_a_fixed_length(spec: Any) -> str | None:
    for name in (
        "enable_adaptive_verification",
        "prefill_context_kv_only",
        "prefill_skip_draft_verification",
    ):
        if getattr(spec, name, False):
            return name
    if spec.num_speculative_tokens_per_batch_size:
        return "num_speculative_tokens_per_batch_size"
    parallel = spec.target_parallel_config
    if ranks.share_experts(spec):
        return "a mixture of experts under data parallelism, whose ranks wait for each other"
    if ranks.each_has_a_scheduler(parallel):
        return "external_launcher, where each rank plans for itself and all must agree"
    # A device that works as it is called can time each stage.
    if parallel.pipeline_parallel_size > 1 and not traits.of_platform().is_synchronous:
        return "pipeline parallelism, where a step's time does not show what its batch cost"
    return None


def _switch(params: Any) -> Any:
    return (getattr(params, "extra_args", None) or {}).get("volley", "on")


def switched_off(params: Any) -> bool:
    return _switch(params) == "off"


def check_switch(params: Any) -> None:
    if (value := _switch(params)) not in ("on", "off"):
        raise VLLMValidationError(
            f'vllm_xargs: "volley" cannot be {value!r}. Set it to "on" or "off".'
        )
