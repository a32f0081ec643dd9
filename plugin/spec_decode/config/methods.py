"""`"method": "volley"`: which drafter it is, and what that asks of the scheduler.

vLLM takes a method's needs from its config class. So each family of drafters has a class and a
private method name, and a drafter's `Needs` choose among them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.utils import is_cloud_storage
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    DraftModelSpeculatorConfig,
    SpeculatorConfig,
    get_custom_speculator_config_class,
)
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig

from ...checkpoints import check_path
from .. import traits
from ..values import Needs
from . import candidates, formats, heads, kinds, ranks, vocabulary
from . import spec as draft_spec
from .head_settings import AUX_LAYERS
from .spec import DraftSpec

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

# A parallel drafter makes any number in one pass, so the planner may go higher where that pays.
DEFAULT_NUM_DRAFTS, PARALLEL_CEILING = 5, 8
# A drafter that trims its drafts reaches this only where it is sure of every token.
TRIMMED_CEILING = 15
PROPOSERS = "vllm_volley.spec_decode.worker.proposer"
PROPOSER, TEXT_PROPOSER = f"{PROPOSERS}.ModelProposer", f"{PROPOSERS}.TextProposer"
OPTIONS = frozenset({"speculator_options"})


class VolleyConfig(SpeculatorConfig):
    """Reads the checkpoint's config, and hands over to its family's class."""

    base_method = "draft_model"
    speculator_class = PROPOSER

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> None:
        return None

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        if spec.model is None and spec.custom_method == "mlp_speculator":
            raise ValueError('mlp_speculator needs a checkpoint. Add "model" to its config.')
        if spec.model == candidates.AUTO:
            spec.model = candidates.choose(spec.target_model_config)
        is_parallel, spec.parallel_drafting = spec.parallel_drafting, None
        found = _recognise(spec)
        # vLLM's configs carry this flag, but it is the checkpoint that decides.
        if is_parallel and not (isinstance(found, formats.Format) and found.kind.needs.parallel):
            raise ValueError(
                f"parallel_drafting needs a PARD or P-EAGLE checkpoint, and {spec.model} is "
                'neither. Set "model" to one, or remove "parallel_drafting".'
            )
        if isinstance(found, heads.Head):
            return heads.configure(spec, found)
        spec.custom_method = found if isinstance(found, str) else _family(found.kind.needs)
        family = get_custom_speculator_config_class(spec.custom_method)
        spec.method = family.base_method
        return family.configure(spec)


def _family(needs: Needs) -> str:
    if not needs.kv_cache:
        return "volley_mlp"
    return "volley_eagle" if needs.reads_ahead else "volley_model"


def _recognise(spec: SpeculativeConfig) -> formats.Format | heads.Head | str:
    """A checkpoint's format, one of vLLM's heads, or the family that needs no checkpoint."""
    target = spec.target_model_config
    if spec.model in (None, "ngram", "[ngram]", "suffix"):
        return "volley_suffix" if spec.model == "suffix" else "volley_ngram"
    if spec.model in ("mtp", target.model) and heads.num_mtp_modules(target):
        return heads.Head("mtp", None)
    if spec.model == "mtp":
        raise ValueError(f'{target.model} has no MTP head. Set "model" to a drafter, or remove it.')
    if is_cloud_storage(spec.model):  # vLLM fetches these later, so only a model will do.
        return formats.LanguageModel(None)
    check_path("drafter", spec.model)
    source = spec.revision, spec.code_revision, target.config_format
    hf_config = get_config(spec.model, target.trust_remote_code, *source)
    is_own = type(formats.find(hf_config)) not in (type(None), formats.LanguageModel)
    return (not is_own and heads.find(hf_config, spec.model)) or formats.recognise(hf_config)


class SuffixConfig(SuffixSpeculatorConfig):
    speculator_class = TEXT_PROPOSER
    supported_options = OPTIONS

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        draft_spec.make(spec, "suffix", kinds.COPYING, spec.speculator_options)
        _default_k(spec, PARALLEL_CEILING)
        super().configure(spec)


class NgramConfig(NgramSpeculatorConfig):
    speculator_class = TEXT_PROPOSER
    supported_options = OPTIONS

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        spec.model = "ngram"
        draft_spec.make(spec, "n-gram", kinds.COPYING, spec.speculator_options)
        _default_k(spec, DEFAULT_NUM_DRAFTS)
        # A short match is worth drafting too: it is either priced, or verified in any case.
        if spec.prompt_lookup_min is None and spec.prompt_lookup_max is None:
            spec.prompt_lookup_min, spec.prompt_lookup_max = 1, 5
        super().configure(spec)


class _CheckpointConfig(DraftModelSpeculatorConfig):
    speculator_class = PROPOSER
    supported_options = OPTIONS
    # vLLM would refuse vocabularies that differ only by padding.
    draft_has_own_vocab = False
    # Draft passes are captured at the target's batch sizes, and need no others.
    one_token_draft_decodes = False
    supports_watermarking = False
    # vLLM would lower the whole server's limit to the drafter's. See `draft_context_len`.
    max_model_len = None

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        super().configure(spec)
        found = draft_spec.of(spec)
        assert found.format
        found.format.fit_to(spec, found.options)
        # A drafter that reads the target's features was trained on that target's tokens.
        models = spec.target_model_config, spec.draft_model_config
        found.format.token_map = vocabulary.match(
            *models, may_differ=not found.needs.target_features
        )
        _refuse_unsupported(spec)

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> Callable[[Any], Any]:
        """Not vLLM's, which would copy the target's --hf-overrides into a model of its own, and
        turn any model that has an MTP layer into that layer."""
        return _adapt

    @classmethod
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        # `draft_hf_overrides` has adapted it. This is the last hook before vLLM's default.
        found = formats.recognise(spec.draft_model_config.hf_config)
        ranks.choose_size(spec, splits=found.kind.needs.kv_cache)
        draft_spec.make(spec, found.name, found, spec.speculator_options)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        found = draft_spec.of(spec)
        assert found.format
        is_ceiling = found.needs.parallel and found.options.adaptive
        default = PARALLEL_CEILING if is_ceiling else DEFAULT_NUM_DRAFTS
        _default_k(spec, found.format.max_drafts or default)

    @property
    def found(self) -> DraftSpec:
        return draft_spec.of(self.spec_config)

    @property
    def parallel_drafting(self) -> bool:
        """Triton's attention sizes its path for short queries by this.

        vllm-ascend's would wait for the device's lengths, though the host's are exact.
        """
        return self.found.needs.parallel and not traits.of_platform().needs_host_lengths

    @property
    def prefer_dense_token_history(self) -> bool:
        """Copying repeats reads the text in every step, which must not cross the host's bus."""
        return self.found.needs.parallel and self.found.options.copies_repeats

    @property
    def draft_context_len(self) -> int | None:
        """The length of text past which the drafter has no positions, and so stops."""
        spec = self.spec_config
        limit = spec.max_model_len or super().max_model_len
        is_short = limit is not None and limit < spec.target_model_config.max_model_len
        return limit if is_short and self.found.needs.kv_cache else None

    @property
    def max_num_new_slots_for_drafting(self) -> int:
        """The tokens that a drafter's first pass has beyond the target's."""
        return self.found.needs.extra_tokens(self.num_speculative_tokens)


class ModelConfig(_CheckpointConfig, StandaloneARSpeculatorConfig):
    """A language model of its own."""

    @property
    def uses_aux_hidden_states(self) -> bool:
        layers = getattr(self.spec_config.draft_model_config.hf_config, AUX_LAYERS, None)
        return bool(layers) and self.found.needs.target_features


class EagleConfig(_CheckpointConfig, Eagle3SpeculatorConfig):
    """Attention layers over the target's features, at the target's positions."""

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> Callable[[Any], Any]:
        return functools.partial(_adapt_head, Eagle3SpeculatorConfig.draft_hf_overrides(spec))


class MlpConfig(_CheckpointConfig):
    """A head on the target's last hidden state, with no cache and so no limit on length."""

    uses_target_hidden_states = True
    shares_target_positions = False


def _default_k(spec: SpeculativeConfig, untrimmed: int) -> None:
    """Sets K, unless the user has."""
    if spec.num_speculative_tokens is None:
        spec.num_speculative_tokens = untrimmed
        # A hybrid target keeps a state for each draft that it might verify.
        if draft_spec.of(spec).trims and not spec.target_model_config.is_hybrid:
            spec.num_speculative_tokens, spec.volley_shorter_default = TRIMMED_CEILING, untrimmed


def _adapt(hf_config: Any) -> Any:
    if found := formats.find(hf_config):  # vLLM first calls this on a dummy config.
        found.adapt_config()
    return hf_config


def _adapt_head(vllm_overrides: Callable[[Any], Any], hf_config: Any) -> Any:
    """A head takes any scaling of the target's positions, but keeps the base it was trained at."""
    theta = (getattr(hf_config, "rope_parameters", None) or {}).get("rope_theta")
    hf_config.architectures = hf_config.architectures or [""]  # vLLM's overrides need one.
    hf_config = vllm_overrides(hf_config)
    if theta is not None:
        hf_config.rope_parameters = hf_config.rope_parameters | {"rope_theta": theta}
        vars(hf_config).pop("rope_theta", None)
    return _adapt(hf_config)


def _refuse_unsupported(spec: SpeculativeConfig) -> None:
    draft, parallel = spec.draft_model_config, spec.target_parallel_config
    is_recurrent = draft_spec.of(spec).needs.recurrent
    for in_use, what, fix in (
        (
            (draft.is_hybrid or draft.is_attention_free) and not is_recurrent,
            "a drafter with this kind of recurrent state",
            "Choose a Qwen3.5, a Qwen3-Next, an LFM2, or one that has only attention layers",
        ),
        (
            parallel.decode_context_parallel_size > 1,
            "context parallelism",
            "Set --decode-context-parallel-size to 1",
        ),
        (
            # vLLM makes the group that experts need only for a target that has some.
            draft.is_moe and not spec.target_model_config.is_moe,
            "a mixture-of-experts drafter for a dense target",
            "Choose a dense drafter",
        ),
        (
            # Its experts would wait for every rank, and ranks may draft different numbers.
            parallel.data_parallel_size > 1 and draft.is_moe,
            "a mixture-of-experts drafter under data parallelism",
            "Choose a dense drafter",
        ),
    ):
        if in_use:
            raise ValueError(f"The volley method does not support {what}. {fix}.")
