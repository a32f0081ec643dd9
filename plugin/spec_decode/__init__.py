"""Speculative decoding. Nothing here asks which device it is on."""

from typing import Any


def in_use(vllm_config: Any) -> bool:
    """Whether the engine runs the volley method, by any spelling."""
    return is_volleys(vllm_config.speculative_config)


def is_volleys(spec: Any) -> bool:
    method = getattr(spec, "custom_method", None) or ""
    return method.startswith("volley") or hasattr(spec, "volley_options")  # See `heads.adopt`.


def register() -> None:
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    from . import formats

    # The first two resolve to one of the rest, which are private.
    for method, config in {
        "volley": "VolleyConfig",
        "mlp_speculator": "VolleyConfig",
        "volley_model": "ModelConfig",
        "volley_eagle": "EagleConfig",
        "volley_mlp": "MlpConfig",
        "volley_ngram": "NgramConfig",
        "volley_suffix": "SuffixConfig",
    }.items():
        register_speculative_method(method, f"{__name__}.config.{config}")
    for kind in formats.FORMATS:
        kind.register()
