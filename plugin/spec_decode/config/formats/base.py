"""A format describes a checkpoint: how to tell, check and load it, and what drafts with it."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..kinds import Kind

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig

    from ..options import Options
    from ..token_map import TokenMap

# The package of the model classes that Volley supplies. vLLM imports them by name, in the workers.
MODELS = "vllm_volley.spec_decode.worker.models"
Shapes = dict[str, tuple[int, ...]]


class HeadKind(NamedTuple):
    name: str
    # Found in the lower-cased names that a config gives itself.
    pattern: str
    # vLLM's own method for it, if there is one.
    method: str | None


# Drafters that sit on a target, and so are no language models, whatever else their configs say.
HEAD_KINDS = (
    HeadKind("DSpark", "dspark", "dspark"),
    HeadKind("DFlash", "dflash|dspine|lilicorr|xpress|glimmerassistant", "dflash"),
    HeadKind("DFly", "dfly", "dfly"),
    HeadKind("EAGLE-3", "eagle3|peagle", "eagle3"),
    HeadKind("EAGLE", "eagle", "eagle"),
    HeadKind("MTP", "mtp|nextn|assistant", "mtp"),
    HeadKind("Medusa", "medusa", None),
)
# Some heads keep their target's architecture name, and only a key gives them away.
HEAD_KEYS = ("dflash_config", "dspark_target_layer_ids", "medusa_num_heads")
# The projection that only an EAGLE head has, by either name.
EAGLE_WEIGHTS = {"fc.weight", "model.fc.weight"}


def head_kind(hf_config: Any) -> HeadKind | None:
    names = [*(hf_config.architectures or ()), hf_config.model_type]
    names += [getattr(hf_config, "speculators_model_type", None) or ""]
    names += [key for key in HEAD_KEYS if getattr(hf_config, key, None)]
    text = " ".join(names).lower()
    return next((kind for kind in HEAD_KINDS if re.search(kind.pattern, text)), None)


class Format:
    name: ClassVar[str]
    kind: Kind
    # Fills the positions after a request's next token.
    mask_token_id = 0
    max_drafts: int | None = None
    # Where its tokenizer is not the target's.
    token_map: TokenMap | None = None

    def __init__(self, hf_config: Any) -> None:
        """Raises if the checkpoint has this format, but cannot be used."""
        self.config = hf_config

    def choose_kind(self, options: Options) -> Kind:
        if self.kind.needs.target_features and not options.target_features:
            raise ValueError(
                f"The {self.name} drafter cannot run without the target's features. Remove "
                '"target_features" from speculator_options.'
            )
        return self.kind

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def register(cls) -> None:
        """Teaches vLLM whatever config and model classes it lacks."""

    def adapt_config(self) -> None:
        """Changes the checkpoint's config before vLLM chooses a model class for it."""

    def fit_to(self, spec: SpeculativeConfig, options: Options) -> None:
        """Settles what depends on the target. Raises if it does not fit that or the settings."""

    def weight_name(self, stored_name: str) -> str:
        """One name for each weight, whichever way a checkpoint spells it."""
        return stored_name

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        """What a checkpoint with the weights named in `found` must hold.

        Raises if the names show that the config misleads.
        """
        raise NotImplementedError

    def load_head(self, vllm_config: VllmConfig, target: nn.Module) -> nn.Module | None:
        """Loads a drafter that sits on the target. The proposer loads any other."""
        return None

    def _mask_token(self, key: str, token: object) -> int:
        vocab_size = self.config.get_text_config().vocab_size
        if type(token) is not int or not 0 <= token < vocab_size:
            raise ValueError(
                f"The {self.name} drafter's {key} is {token!r}, which is not a token id from 0 to "
                f"{vocab_size - 1}. Set it in config.json to the mask token used in training."
            )
        return token


def check_hidden_size(name: str, made_for: int, target: ModelConfig) -> None:
    if made_for != target.get_hidden_size():
        raise ValueError(
            f"The {name} drafter was made for a hidden size of {made_for}, but "
            f"{target.model} has {target.get_hidden_size()}. Choose one trained on this target."
        )


def check_layers_read(name: str, layer_ids: Collection[int], target: ModelConfig) -> None:
    depth = target.get_total_num_hidden_layers()
    if len(set(layer_ids) & set(range(depth + 1))) < len(layer_ids):
        raise ValueError(
            f"The {name} drafter reads the target after layers {list(layer_ids)}, but these must "
            f"differ and lie from 0 to {depth}. Choose a drafter trained on this target."
        )
