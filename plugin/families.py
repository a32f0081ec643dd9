"""What Volley knows of particular families of models, as targets and as drafters."""

from typing import Any

# Each is the `model_type` of a text config.
DELTA_NETS = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
RECURRENT = *DELTA_NETS, "lfm2"
# Each is the `model_type` of a whole config, whose vision encoder runs on the CPU and Ascend.
SIGHTED = "idefics3", "smolvlm", "gemma3", "mistral3", "qwen3_vl", "qwen3_5", "qwen3_5_moe"


def as_text_only(model: Any) -> None:
    """Text has the same position on each of M-RoPE's axes, which makes it the ordinary rotary."""
    parameters = getattr(model.hf_text_config, "rope_parameters", None) or {}
    for name in ("mrope_section", "mrope_interleaved"):
        parameters.pop(name, None)
