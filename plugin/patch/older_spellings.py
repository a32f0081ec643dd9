"""Sends the speculative configs that vLLM no longer serves to the volley method."""

import functools
from typing import Any

from .base import ALL_BACKENDS, Patch


def _was_dropped(method: str | None, parallel: bool, model: Any, revision: str | None) -> bool:
    from transformers import PreTrainedConfig

    if parallel and method in ("draft_model", "eagle3"):
        return True
    if method not in (None, "draft_model", "eagle3") or model in (None, "ngram", "[ngram]"):
        return False
    try:  # vLLM used to tell these from the checkpoint alone.
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, ValueError):
        return False  # The host will say what is wrong with it.
    has_mask = "pard_token" in config or ("ptd_token_id" in config and "eagle3" in model.lower())
    return (
        config.get("model_type") == "mlp_speculator"
        or config.get("speculators_model_type") == "peagle"
        or (parallel and has_mask)
    )


def _with_older_spellings(create: Any) -> Any:
    @functools.wraps(create)
    def create_speculative_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {
            key.replace("-", "_"): value for key, value in (self.speculative_config or {}).items()
        }
        if _was_dropped(
            given.get("method", self.spec_method),
            bool(given.get("parallel_drafting")),
            given.get("model", self.spec_model),
            given.get("revision"),
        ):
            if self.spec_method is None:
                self.speculative_config = given | {"method": "volley"}
            else:
                self.spec_method = "volley"
        return create(self, *args, **kwargs)

    return create_speculative_config


PATCH = Patch(
    name="older_spellings",
    target="vllm.engine.arg_utils:EngineArgs.create_speculative_config",
    parameters=("self", "target_model_config", "target_parallel_config"),
    backends=ALL_BACKENDS,
    why="A plugin can register a new method's name, but cannot take over a case of a built-in one.",
    remove_when="vLLM serves PARD, P-EAGLE and MLP speculators again.",
    replace=_with_older_spellings,
)
