"""Makes a refusal say whether it means the target or the drafter."""

import contextlib
import functools
from typing import Any

from ..backends.base.limits import about
from .base import ALL_BACKENDS, Patch


def _naming_the_drafter(configure: Any) -> Any:
    @functools.wraps(configure)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        with about(self) if self.runner == "draft" else contextlib.nullcontext():
            configure(self, *args, **kwargs)

    return post_init


CONFIG = Patch(
    name="named_refusals.config",
    target="vllm.config.model:ModelConfig.__post_init__",
    parameters=None,  # They are passed on as they come.
    backends=ALL_BACKENDS,
    why="It refuses a drafter's config in the same words as a target's.",
    remove_when="Its errors name their model.",
    replace=_naming_the_drafter,
)


def _with_checks(create_model: Any) -> Any:
    from vllm.platforms import current_platform

    from ..backends.base import experts

    @functools.wraps(create_model)
    def create(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with about(model_config):
            model = create_model(self, vllm_config, model_config, prefix)
            # Checked here too so that the refusal is named, and comes before weights are read.
            experts.prepare(model, current_platform.limits)
            current_platform.limits.check_layers(model)
        return model

    return create


LAYERS = Patch(
    name="named_refusals.layers",
    target="vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model",
    parameters=("self", "vllm_config", "model_config", "prefix"),
    backends=("cpu", "ascend"),
    why="A layer cannot tell which model it belongs to: a draft head is given the target's config.",
    remove_when="vLLM tells a layer which model is being built.",
    replace=_with_checks,
    process="worker",
)
