"""The draft heads that vLLM's speculators run: MTP, EAGLE, EAGLE-3, DFlash, DSpark and their kin.

Their configs stay vLLM's, so each of its variants works. `adopt` makes one Volley's, and the worker
then extends its speculator: see `worker/head_proposer.py`.
"""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from ...checkpoints import load_weights
from ...runtime import logger
from .. import traits
from . import head_settings, kinds
from . import spec as draft_spec
from .formats.base import EAGLE_WEIGHTS, HEAD_KINDS, check_hidden_size, check_layers_read, head_kind
from .options import vllm_rule_setting

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig

NAMES = {kind.method: kind.name for kind in HEAD_KINDS if kind.method}
# A head that was trained for one draft, or a few, guesses the later ones poorly.
DEFAULT_NUM_DRAFTS = {"mtp": 3, "eagle": 3, "eagle3": 5}
# The architectures whose configs are known to describe their target.
CHECKED = r"(Eagle3?)?(Llama|Qwen3)ForCausalLM(Eagle3)?|DFlash2?DraftModel|Qwen3DSparkModel"


class Head(NamedTuple):
    method: str
    # None for the MTP head in the target's own checkpoint.
    hf_config: Any


def is_adopted(spec: SpeculativeConfig | None) -> bool:
    found = draft_spec.find(spec)
    return found is not None and found.drafter == kinds.VLLM_HEAD.drafter


def num_mtp_modules(target: ModelConfig) -> int:
    """How many modules the MTP head in the target's own checkpoint has, by its config."""
    from vllm.config.speculative import MTPModelTypes, SpeculativeConfig

    head = SpeculativeConfig.hf_config_override(copy.deepcopy(target.hf_config))
    if head.model_type == "qwen3_next_mtp":  # Its config does not count its one module.
        return head.n_predict or 1
    is_mtp = head.model_type in get_args(MTPModelTypes)
    return (getattr(head, "n_predict", None) or 0) if is_mtp else 0


def find(hf_config: Any, name: str) -> Head | None:
    """For a checkpoint that has none of Volley's formats, or only seems to be a language model."""
    method = None
    if kind := head_kind(hf_config):
        method = kind.method
    elif hasattr(hf_config, "draft_vocab_size"):  # The authors' checkpoints say they are Llamas.
        method = "eagle3"
    elif getattr(hf_config, "num_hidden_layers", 0) == 1 and _is_eagle(name):
        method = "eagle"
    return Head(method, hf_config) if method else None


def _is_eagle(name: str) -> bool:
    """EAGLE's config is a one-layer language model's, so only its weights or its name tell."""
    stored = [*Path(name).glob("*.safetensors")] or [*Path(name).glob("pytorch_model*.bin")]
    if not stored:  # They have not been downloaded.
        return "eagle" in name.lower()
    return any(EAGLE_WEIGHTS & load_weights(it, it.suffix != ".bin").keys() for it in stored)


def configure(spec: SpeculativeConfig, head: Head) -> None:
    """Turns `"method": "volley"` into vLLM's method for the head."""
    from vllm.v1.worker.gpu.spec_decode.speculator_config import get_method_config_class

    method, hf_config = head
    options, spec.speculator_options = spec.speculator_options, None
    spec.custom_method, spec.method = None, method
    family, num_drafts = get_method_config_class(spec), DEFAULT_NUM_DRAFTS.get(method)
    if hf_config is None:
        spec.model = family.default_model(spec)
        if (num_modules := num_mtp_modules(spec.target_model_config)) > 1:
            num_drafts = num_modules
    else:
        head_settings.refuse_unserved(hf_config)
    spec.num_speculative_tokens = (
        spec.num_speculative_tokens or num_drafts or _block(spec, hf_config)
    )
    family.configure(spec)
    if traits.of_platform().has_volley_engine:
        adopt(spec, options or {})
    elif options:
        raise ValueError(
            f"On this platform, vLLM serves {NAMES[method]} itself. Remove speculator_options."
        )
    else:
        logger.warning('On this platform vLLM serves the draft head. Set "method" to "%s".', method)


def _block(spec: SpeculativeConfig, hf_config: Any) -> int:
    """The drafts in the block that a parallel head was trained for."""
    from transformers import PreTrainedConfig

    stored, _ = PreTrainedConfig.get_config_dict(spec.model, revision=spec.revision)
    settings = stored | (getattr(hf_config, "dflash_config", None) or {})
    if not (size := settings.get("block_size") or settings.get("dspark_block_size")):
        raise ValueError("The drafter's config has no block_size. Set num_speculative_tokens.")
    is_dspark = spec.method == "dspark" and "speculators_model_type" not in stored
    return size - (not settings.get("sample_from_anchor", is_dspark))


def adopt(spec: SpeculativeConfig, options: dict[str, Any]) -> None:
    """Takes a config that vLLM has set up, and the `speculator_options` that it was not shown."""
    # A config that asks for a part of vLLM's own rule gets that rule.
    keeps_rule = vllm_rule_setting(spec) or spec.draft_sample_method != "greedy"
    options = ({"acceptance": "rejection"} if keeps_rule else {}) | options
    is_parallel = spec.speculator_config.parallel_drafting
    is_eager = spec.enforce_eager or spec.target_model_config.enforce_eager
    is_joined = traits.of_platform().has_own_heads and not is_eager
    drafts_all = is_parallel or is_joined or spec.use_multi_module_mtp()
    needs = kinds.VLLM_HEAD.needs._replace(parallel=is_parallel, always_drafts_all=drafts_all)
    draft_spec.make(spec, NAMES[spec.method], kinds.VLLM_HEAD._replace(needs=needs), options)

    # The speculators library trains only a head's windowed layers to be causal. vLLM makes them
    # all so, and is right again where the key is absent.
    draft = spec.draft_model_config.hf_config
    if draft.model_type == "speculators" and getattr(draft, "dflash_config", {}).get("causal"):
        del draft.dflash_config["causal"]
    if re.fullmatch(CHECKED, spec.draft_model_config.architecture):
        head_settings.translate(draft)
        _check_fit(spec)


def _check_fit(spec: SpeculativeConfig) -> None:
    """vLLM would find out only from a failed matrix product."""
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    name, draft = NAMES[spec.method], spec.draft_model_config.hf_config
    if spec.method == "dspark" and not getattr(draft, "markov_rank", None):
        raise ValueError(
            "The DSpark drafter's config has no markov_rank, and vLLM's DSpark needs a Markov "
            "head. Choose another drafter."
        )
    made_for = getattr(draft, "target_hidden_size", None) or draft.hidden_size
    check_hidden_size(name, made_for, spec.target_model_config)
    check_layers_read(name, get_eagle3_aux_layers_from_config(spec) or (), spec.target_model_config)
