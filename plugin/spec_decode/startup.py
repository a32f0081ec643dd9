"""The one line that says how an engine will run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..runtime import logger
from . import formats, in_use
from .options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def announce(config: VllmConfig, backend: str, kernels: str) -> None:
    parts = [f"{backend} backend", kernels]
    if in_use(config):
        spec = config.speculative_config
        options, drafter = Options.of(spec), "n-gram drafter"
        if spec.method != "ngram":
            kind = formats.recognise(spec.draft_model_config.hf_config)
            drafter = f"{kind.name} drafter on {options.draft_weights} weights"
        k = f"K {'up to' if options.adaptive else '='} {spec.num_speculative_tokens}"
        parts += [drafter, k, f"{options.acceptance} acceptance"]
    logger.info("Volley: %s.", ", ".join(parts))
