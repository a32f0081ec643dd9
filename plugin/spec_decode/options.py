"""`speculator_options`."""

from __future__ import annotations

import difflib
import json
from typing import Any, NamedTuple

from vllm.platforms import current_platform

# Each option's values, default first, where Volley does not supply the worker. A backend replaces
# entries through its platform's `speculator_choices`.
HOST_CHOICES: dict[str, tuple[Any, ...]] = {
    "acceptance": ("rejection",),
    "adaptive": (False,),
    "draft_weights": ("original",),
}


class Options(NamedTuple):
    """The user's options, checked and with defaults filled in."""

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
