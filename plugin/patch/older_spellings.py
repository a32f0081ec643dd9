"""Sends other spellings to the volley method: those that vLLM dropped, and its own for heads."""

import functools
import re
from typing import Any

from .base import ALL_BACKENDS, Patch

ACCEPTANCE_METHODS = {"rejection_sampler": "rejection", "typical_acceptance_sampler": "typical"}


def _serves(method: str | None, model: Any) -> bool:
    """Whether the volley method can take over a config that vLLM would otherwise serve."""
    if method is None:  # vLLM tells its own heads by their names.
        return model is not None and not re.search("eagle|dflash|dspark|mtp", model.lower())
    return method in ("volley", "mlp_speculator", "draft_model", "ngram", "suffix")


def _take_acceptance(given: dict[str, Any]) -> dict[str, Any]:
    """Removes the keys that used to choose a rule, and returns them as Volley's options."""
    from ..spec_decode.options import POSTERIOR

    if (name := given.pop("acceptance_method", None)) is None:
        return {}
    if not isinstance(name, str) or name not in ACCEPTANCE_METHODS:
        raise ValueError(
            f"acceptance_method cannot be {name!r}. Set it to one of: "
            f"{', '.join(ACCEPTANCE_METHODS)}."
        )
    rule = ACCEPTANCE_METHODS[name]
    if (other := (given.get("speculator_options") or {}).get("acceptance", rule)) != rule:
        raise ValueError(
            f"acceptance_method is {name!r}, but speculator_options has the acceptance {other!r}. "
            "Remove one of them."
        )
    bars = {key: value for key in POSTERIOR if (value := given.pop(key, None)) is not None}
    return {"acceptance": rule} | (bars if rule == "typical" else {})


def _was_dropped(method: str | None, parallel: bool, model: Any, revision: str | None) -> bool:
    from transformers import PreTrainedConfig

    if parallel and method in ("draft_model", "eagle3"):
        return True
    if method not in (None, "draft_model", "eagle3") or model in (None, "ngram", "[ngram]"):
        return False
    try:  # vLLM used to tell these from the checkpoint alone.
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, ValueError):
        return False  # vLLM will say what is wrong with it.
    has_mask = "pard_token" in config or ("ptd_token_id" in config and "eagle3" in model.lower())
    return (
        config.get("model_type") == "mlp_speculator"
        or config.get("speculators_model_type") == "peagle"
        or (parallel and has_mask)
    )


def _with_older_spellings(create: Any) -> Any:
    @functools.wraps(create)
    def create_speculative_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

        from ..spec_decode import heads, traits

        given = {
            key.replace("-", "_"): value for key, value in (self.speculative_config or {}).items()
        }
        method, model = given.get("method", self.spec_method), given.get("model", self.spec_model)
        options = _take_acceptance(given)
        parallel, revision = bool(given.get("parallel_drafting")), given.get("revision")
        if options:
            given["speculator_options"] = options | (given.get("speculator_options") or {})
        is_asked = given.get("speculator_options") is not None
        adopts = is_asked or traits.of_platform().adopts_heads
        is_suffix, head_options = method == "suffix" and adopts, None
        if is_suffix:
            given["model"], self.spec_model = "suffix", None
        if (
            _was_dropped(method, parallel, model, revision)
            or (is_asked and _serves(method, model))
            or is_suffix
        ):
            if self.spec_method is None:
                given["method"] = "volley"
            else:
                self.spec_method = "volley"
        elif method not in registered_speculative_methods():
            head_options = given.pop("speculator_options", None)

        self.speculative_config = given or self.speculative_config
        spec = create(self, *args, **kwargs)
        if head_options is not None:  # These arguments may be used again.
            self.speculative_config = given | {"speculator_options": head_options}
        if not (adopts and spec) or spec.custom_method or heads.is_adopted(spec):
            return spec
        if spec.method in heads.NAMES and traits.of_platform().has_volley_engine:
            heads.adopt(spec, head_options or {})
        elif head_options not in (None, {}, {"acceptance": "rejection"}):
            raise ValueError(
                f"Volley leaves {spec.method} to vLLM here, so it takes no speculator_options or "
                "typical acceptance. Remove those, or choose another drafter."
            )
        return spec

    return create_speculative_config


PATCH = Patch(
    name="older_spellings",
    target="vllm.engine.arg_utils:EngineArgs.create_speculative_config",
    parameters=("self", "target_model_config", "target_parallel_config"),
    backends=ALL_BACKENDS,
    why="A plugin can register a new method's name, but cannot take over a case of a built-in one.",
    remove_when="vLLM serves PARD, P-EAGLE, MLP speculators and acceptance_method again.",
    replace=_with_older_spellings,
)
