"""`"method": "volley"`: its options, and what it asks of the scheduler. Loads in every process."""

from __future__ import annotations

import difflib
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from . import drafters

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

DEFAULT_NUM_DRAFTS = 5

# Each option's values, default first, where Volley does not supply the worker. A backend replaces
# entries through its platform's `speculator_choices`.
HOST_CHOICES: dict[str, tuple[Any, ...]] = {
    "acceptance": ("rejection",),
    "adaptive": (False,),
    "draft_weights": ("original",),
}


class Options(NamedTuple):
    """`speculator_options`, checked and with defaults filled in."""

    acceptance: str
    adaptive: bool
    draft_weights: str

    @classmethod
    def parse(cls, given: dict[str, Any] | None) -> Options:
        choices = HOST_CHOICES | getattr(type(current_platform), "speculator_choices", {})
        for name, value in (given or {}).items():
            if name not in choices:
                nearest = difflib.get_close_matches(name, choices, n=1)
                hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
                raise ValueError(
                    f"speculator_options has no option '{name}'. {hint}"
                    f"The options are: {', '.join(choices)}."
                )
            if value not in choices[name]:
                raise ValueError(
                    f"speculator_options: '{name}' cannot be {value!r} on this backend. "
                    f"Set it to one of: {', '.join(map(json.dumps, choices[name]))}."
                )
        return cls(**{name: values[0] for name, values in choices.items()} | (given or {}))


class VolleyConfig(StandaloneARSpeculatorConfig):
    speculator_class = f"{__package__}.proposer.Proposer"
    supported_options = StandaloneARSpeculatorConfig.supported_options | {"speculator_options"}

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str:
        raise ValueError(
            'The volley method needs a drafter. Add "model" to the speculative config: a small '
            "model with the target's tokenizer, or a PARD checkpoint."
        )

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        Options.parse(spec.speculator_options)
        super().configure(spec)
        drafters.recognise(spec.draft_model_config.hf_config)
        _refuse_unsupported(spec)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = DEFAULT_NUM_DRAFTS

    @property
    def max_num_new_slots_for_drafting(self) -> int:
        """The rows that a drafter's first pass has beyond the target's."""
        drafter = drafters.recognise(self.spec_config.draft_model_config.hf_config)
        return drafter.drafts_per_pass(self.num_speculative_tokens)


def _refuse_unsupported(spec: SpeculativeConfig) -> None:
    draft, parallel = spec.draft_model_config, spec.target_parallel_config
    remove = "Remove it from the speculative config"
    for in_use, what, fix in (
        (spec.draft_sample_method != "greedy", "draft_sample_method", remove),
        (spec.enable_adaptive_verification, "enable_adaptive_verification", remove),
        (spec.use_local_argmax_reduction, "use_local_argmax_reduction", remove),
        (
            spec.draft_tensor_parallel_size != parallel.tensor_parallel_size,
            "a draft_tensor_parallel_size other than the target's",
            remove,
        ),
        (
            draft.is_hybrid or draft.is_attention_free,
            "a drafter with recurrent state",
            "Choose one that has only attention layers",
        ),
        (
            parallel.decode_context_parallel_size > 1,
            "context parallelism",
            "Set --decode-context-parallel-size to 1",
        ),
        (
            parallel.data_parallel_size > 1 and spec.target_model_config.is_moe,
            "a mixture-of-experts target under data parallelism",
            "Set --data-parallel-size to 1",
        ),
    ):
        if in_use:
            raise ValueError(f"The volley method does not support {what}. {fix}.")
