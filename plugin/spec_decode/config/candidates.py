"""`"model": "auto"`: the drafters that could serve a target, best first, and the choice of one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import ModelCard
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, get_hf_file_to_dict

from ...runtime import logger
from .. import traits
from . import heads, published

if TYPE_CHECKING:
    from vllm.config import ModelConfig

AUTO = "auto"
# A language model drafts only for a target that computes with so many times its parameters.
LEAST_RATIO = 5
# Each with its billions of parameters. The first are by the start of a `model_type`.
RELATIVES = {
    "qwen2": ("Qwen/Qwen2.5-0.5B-Instruct", 0.5),
    "qwen3": ("Qwen/Qwen3-0.6B", 0.6),
    "gemma3": ("google/gemma-3-270m-it", 0.27),
    "lfm2": ("LiquidAI/LFM2-350M", 0.35),
}
GENERAL = ("Qwen/Qwen3-0.6B", 0.6), ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135)
# A general model agrees with the target less often, so it must be cheaper still.
LEAST_GENERAL_RATIO = 10
# What a quantized copy adds to its original's name.
QUANTIZED = r"[-_.](fp8|awq|gptq|int[48]|w\d+a\d+|[a-z]+fp4|bf16|quantized)\b.*"


class Candidate(NamedTuple):
    # As the speculative config takes it.
    model: str
    what: str

    @property
    def needs_download(self) -> bool:
        return "/" in self.model


def of(target: ModelConfig) -> list[Candidate]:
    """It reads only the target's config."""
    found: dict[str, Candidate] = {}
    for candidate in _in_order(target):
        found.setdefault(candidate.model, candidate)
    return list(found.values())


def _in_order(target: ModelConfig) -> Iterator[Candidate]:
    name, size = _name_of(target.model), _billions_a_token(target)
    if heads.num_mtp_modules(target):
        yield Candidate("mtp", "the target's own MTP head")

    own = [it for it in published.FOR_A_TARGET if it.target.lower() == name]
    family = [it for it in published.FOR_A_FAMILY if it.target.lower() in name]
    wants_parallel = traits.of_platform().verifies_cheaply
    own.sort(key=lambda it: (it.kind in published.PARALLEL_KINDS) != wants_parallel)
    for it in own + family:
        if LEAST_RATIO * it.size <= size:
            yield Candidate(it.model, f"a {it.kind} drafter listed at {it.source}")

    for start, (model, its_size) in RELATIVES.items():
        if target.hf_text_config.model_type.startswith(start) and LEAST_RATIO * its_size <= size:
            yield Candidate(model, "a small model of the target's family")
    for model, its_size in GENERAL:
        if LEAST_GENERAL_RATIO * its_size <= size:
            yield Candidate(model, "a general small model")
    yield Candidate("ngram", "repeats in each request's own text")


def _name_of(model: str) -> str:
    """Of an id, a folder, or a snapshot in the hub's cache."""
    cached = re.search(r"models--[^/]+?--([^/]+)", model)
    name = cached[1] if cached else Path(model).absolute().name
    return re.sub(QUANTIZED, "", name.lower()).removeprefix("meta-")


def _billions_a_token(target: ModelConfig) -> float:
    """Roughly, the parameters that a token passes through."""
    text, width = target.hf_text_config, target.get_hidden_size()
    inner = getattr(text, "intermediate_size", None)
    if not isinstance(inner, int):
        inner = 3 * width
    if target.is_moe:
        each = getattr(text, "moe_intermediate_size", None) or inner
        inner = each * (getattr(text, "num_experts_per_tok", None) or 1)
    layers = target.get_total_num_hidden_layers() * 3 * (width + inner)
    return width * (layers + target.get_vocab_size()) / 1e9


def choose(target: ModelConfig) -> str:
    """The first that can be had. The last needs no download, so there always is one."""
    for candidate in of(target):
        if not (obstacle := _obstacle(candidate, target)):
            break
        logger.info("Passing over the drafter %s, since %s.", candidate.model, obstacle)
    licence = f" Its licence: {_licence(candidate.model)}." if candidate.needs_download else ""
    logger.info('"auto" chose "%s", %s.%s', candidate.model, candidate.what, licence)
    return candidate.model


def _obstacle(candidate: Candidate, target: ModelConfig) -> str | None:
    if not candidate.needs_download:
        return None
    if not (config := get_hf_file_to_dict("config.json", candidate.model)):
        return "it cannot be downloaded here"
    if target.trust_remote_code:
        # vLLM would extend that trust to a repository that the user never named.
        tokenizer = get_hf_file_to_dict("tokenizer_config.json", candidate.model) or {}
        if "auto_map" in config | tokenizer:
            return "--trust-remote-code would run its code"
    return None


def _licence(model: str) -> str:
    card = ModelCard((get_hf_file_bytes("README.md", model) or b"---\n---\n").decode()).data
    return card.get("license_name") or card.get("license") or "its model card states none"
