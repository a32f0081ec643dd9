"""`speculator_options`, and the switch that one request may carry."""

from __future__ import annotations

import difflib
import json
from typing import Any, NamedTuple

from vllm.exceptions import VLLMValidationError

from . import traits

# Each option's values, default first, where Volley does not supply the worker. A backend replaces
# entries through its platform's `speculator_choices`.
HOST_CHOICES: dict[str, tuple[Any, ...]] = {
    "acceptance": ("rejection",),
    "adaptive": (False,),
    "draft_weights": ("original",),
    "copy_repeats": (True, False),
}
POSTERIOR = ("posterior_threshold", "posterior_alpha")


class Options(NamedTuple):
    """The user's options, checked and with defaults filled in."""

    acceptance: str
    adaptive: bool
    draft_weights: str
    posterior_threshold: float = 0.09
    posterior_alpha: float = 0.3
    copy_repeats: bool = True

    @classmethod
    def of(cls, spec: Any) -> Options:
        given = spec.speculator_options or {}
        device = traits.of_platform()
        choices = HOST_CHOICES | {"draft_weights": device.draft_weights}
        if device.has_volley_engine:
            choices |= {"acceptance": ("exact", "rejection", "typical"), "adaptive": (True, False)}
        for name, value in given.items():
            if name not in cls._fields:
                nearest = difflib.get_close_matches(name, cls._fields, n=1)
                hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
                raise ValueError(
                    f"speculator_options has no option '{name}'. {hint}"
                    f"The options are: {', '.join(cls._fields)}."
                )
            if name in POSTERIOR:
                _check_posterior(name, value, given.get("acceptance"))
            elif value not in choices[name]:
                raise ValueError(
                    f"speculator_options: '{name}' cannot be {value!r} on this backend. "
                    f"Set it to one of: {', '.join(map(json.dumps, choices[name]))}."
                )
        options = cls(**{name: values[0] for name, values in choices.items()} | given)
        if conflict := _needs_a_fixed_length(spec):
            if given.get("adaptive"):
                raise ValueError(f'"adaptive" cannot be true with {conflict}. Remove one of them.')
            return options._replace(adaptive=False)
        if options.acceptance != "exact" and "adaptive" not in given:
            return options._replace(adaptive=False)  # A seed's text would depend on the clock.
        return options


def _needs_a_fixed_length(spec: Any) -> str | None:
    if spec.num_speculative_tokens_per_batch_size:
        return "num_speculative_tokens_per_batch_size"
    if spec.target_parallel_config.data_parallel_size > 1 and spec.target_model_config.is_moe:
        return "a mixture of experts under data parallelism, whose ranks wait for each other"
    return None


def _check_posterior(name: str, value: Any, acceptance: str | None) -> None:
    if acceptance != "typical":
        raise ValueError(
            f"speculator_options: '{name}' belongs to typical acceptance. "
            'Add "acceptance": "typical", or remove it.'
        )
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ValueError(
            f"speculator_options: '{name}' cannot be {value!r}. Set it to a number from 0 to 1."
        )


def _switch(params: Any) -> Any:
    return (getattr(params, "extra_args", None) or {}).get("volley", "on")


def switched_off(params: Any) -> bool:
    return _switch(params) == "off"


def check_switch(params: Any) -> None:
    if (value := _switch(params)) not in ("on", "off"):
        raise VLLMValidationError(
            f'vllm_xargs: "volley" cannot be {value!r}. Set it to "on" or "off".'
        )
