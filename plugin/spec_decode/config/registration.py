"""Teaches vLLM the volley method."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from . import formats

# The first two resolve to one of the rest, which are private.
METHODS = {
    "volley": "VolleyConfig",
    "mlp_speculator": "VolleyConfig",
    "volley_model": "ModelConfig",
    "volley_eagle": "EagleConfig",
    "volley_mlp": "MlpConfig",
    "volley_ngram": "NgramConfig",
    "volley_suffix": "SuffixConfig",
}


def register() -> None:
    for method, config in METHODS.items():
        register_speculative_method(method, f"{__package__}.methods.{config}")
    for checkpoint_format in formats.FORMATS:
        checkpoint_format.register()
