"""Sends a config that uses one of vLLM's own method names to Volley, where Volley serves it."""

import functools
from typing import Any

from ..spec_decode import traits
from ..spec_decode.config import heads
from .base import ALL_BACKENDS, Patch


def _serves(method: str | None, model: Any) -> bool:
    """Whether the volley method can take over a config that vLLM would otherwise serve."""
    if method is None:  # vLLM tells its own heads by their names.
        return model is not None and not any(it in model.lower() for it in heads.NAMES)
    return method in ("volley", "mlp_speculator", "draft_model", "ngram", "suffix")


def _only_volley_serves(
    method: str | None, parallel: bool, model: Any, revision: str | None
) -> bool:
    from transformers import PreTrainedConfig

    if parallel and method in ("draft_model", "eagle3"):
        return True
    if method not in (None, "draft_model", "eagle3") or model in (None, "ngram", "[ngram]"):
        return False
    try:  # The checkpoint alone can tell.
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, ValueError):
        return False  # vLLM will say what is wrong with it.
    has_mask = "pard_token" in config or ("ptd_token_id" in config and "eagle3" in model.lower())
    return (
        config.get("model_type") == "mlp_speculator"
        or config.get("speculators_model_type") == "peagle"
        or (parallel and has_mask)
    )


def _with_vllm_method_names(create: Any) -> Any:
    @functools.wraps(create)
    def create_speculative_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

        given = {
            key.replace("-", "_"): value for key, value in (self.speculative_config or {}).items()
        }
        method, model = given.get("method", self.spec_method), given.get("model", self.spec_model)
        parallel, revision = bool(given.get("parallel_drafting")), given.get("revision")
        is_asked = given.get("speculator_options") is not None
        adopts = is_asked or traits.of_platform().adopts_heads
        is_suffix, head_options = method == "suffix" and adopts, None
        if is_suffix:
            given["model"], self.spec_model = "suffix", None
        if (
            _only_volley_serves(method, parallel, model, revision)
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
                f"Volley leaves {spec.method} to vLLM here, so it takes no speculator_options. "
                "Remove them, or choose another drafter."
            )
        return spec

    return create_speculative_config


PATCH = Patch(
    name="vllm_method_names",
    target="vllm.engine.arg_utils:EngineArgs.create_speculative_config",
    parameters=("self", "target_model_config", "target_parallel_config"),
    backends=ALL_BACKENDS,
    why="A plugin can register a new method's name, but cannot take over a case of a built-in one.",
    remove_when="vLLM serves PARD, P-EAGLE and MLP speculators, and a plugin can extend a method.",
    replace=_with_vllm_method_names,
)
