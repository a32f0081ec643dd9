"""Keeps `vllm serve P_EAGLE_CHECKPOINT` working: the speculators format names its own target."""

from typing import Any

from .base import ALL_BACKENDS, Patch


def _with_p_eagle(build: Any) -> Any:
    def build_vllm_speculative_config(config_dict: dict[str, Any]) -> Any:
        if config_dict.get("speculators_model_type") == "peagle":
            # vLLM takes this type for the method, and refuses it unless it is the `base_method` of
            # the method that the user named. `vllm_method_names` recognises P-EAGLE again later.
            config_dict = config_dict | {"speculators_model_type": "draft_model"}
        return build(config_dict)

    return staticmethod(build_vllm_speculative_config)


PATCH = Patch(
    name="p_eagle_as_model",
    target="vllm.transformers_utils.configs.speculators.base:"
    "SpeculatorsConfig.build_vllm_speculative_config",
    parameters=("config_dict",),
    backends=ALL_BACKENDS,
    why="It refuses the peagle type by name, before any speculative config exists.",
    remove_when="The refusal goes.",
    replace=_with_p_eagle,
)
