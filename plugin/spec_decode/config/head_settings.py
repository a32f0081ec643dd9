"""The settings that the authors of a draft head store under names which vLLM does not read.

vLLM would build the head without them, and it would draft poorly. Each is translated or refused.
"""

from typing import Any

from ...runtime import logger

# The key from which vLLM takes the target's layers to output.
AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
SECTIONS = ("eagle_config", "dflash_config", "dspark_config")
# Those that change what a head computes, with the only values that vLLM's heads compute.
ONLY = {
    "projector_type": (None, "dspark"),
    "markov_head_type": (None, "vanilla"),
    "pure_draft_prefix_len": (None, 0),
    "shift_label": (None, False),
}
# SpecForge has these in a section, and vLLM reads them at the top.
LIFTED = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")
MEANS_CAUSAL = ("causal_head", "dflash_query_causal")
# Those that vLLM reads in a section, and those that only training or a shape depends on.
KNOWN = f"""
    add_swa_attention_sink_bias attention_value_scale causal conv_group_size conv_kernel_size
    final_logit_softcapping layer_ids mask_token_id norm_before_fc sample_from_anchor selector_rank
    selector_top_k swa_window_size target_layer_ids use_aux_hidden_state use_swa {AUX_LAYERS}
    attention_mode block_size confidence_head_alpha
""".split()


def _in_sections(hf_config: Any) -> dict[str, Any]:
    sections = (getattr(hf_config, name, None) or {} for name in SECTIONS)
    return {key: value for section in sections for key, value in section.items()}


def refuse_unserved(hf_config: Any) -> None:
    settings = vars(hf_config) | _in_sections(hf_config)
    for key, values in ONLY.items():
        if settings.get(key) not in values:
            raise ValueError(
                f"The drafter's config has {key}: {settings[key]!r}, a kind of draft head that "
                "neither Volley nor vLLM computes. Choose another drafter."
            )


def translate(hf_config: Any) -> None:
    refuse_unserved(hf_config)
    nested = _in_sections(hf_config)
    settings = nested | vars(hf_config)
    # At the top, a number counts the layers that have run. SpecForge and ModelOpt give the index
    # of the last of them.
    if nested.get(AUX_LAYERS) and not getattr(hf_config, AUX_LAYERS, None):
        setattr(hf_config, AUX_LAYERS, [index + 1 for index in nested[AUX_LAYERS]])
    for key in nested.keys() & LIFTED:
        setattr(hf_config, key, settings[key])
    if "enable_confidence_head" not in settings and settings.get("confidence_head_alpha"):
        hf_config.enable_confidence_head = True
    for key in settings.keys() & MEANS_CAUSAL:
        hf_config.is_causal = bool(settings[key])
    unknown = {key for key, value in nested.items() if value} - {
        *KNOWN,
        *ONLY,
        *LIFTED,
        *MEANS_CAUSAL,
    }
    if unknown:
        logger.warning(
            "The drafter's config has %s, which nothing reads. If its drafts depend on that, fewer "
            "will be accepted; the text does not change.",
            ", ".join(sorted(unknown)),
        )
