"""What the proposer needs to know about a checkpoint format."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import SpeculativeConfig, VllmConfig

Shapes = dict[str, tuple[int, ...]]


class Needs(NamedTuple):
    kv_cache: bool


class Format:
    """The defaults describe a language model that drafts one token a pass."""

    name: ClassVar[str]
    # Its family in `spec_decode.config`.
    method: ClassVar[str] = "volley_model"
    # Whether one pass gives all of a step's drafts.
    parallel: ClassVar[bool] = False
    # Whether it has a KV cache. Otherwise it works from the target's last hidden state.
    attends: ClassVar[bool] = True
    # 1 if each position is fed the token after its own.
    shift: ClassVar[int] = 0
    # Fills the rows after a request's newest token.
    mask_token_id = 0
    max_drafts: int | None = None

    def __init__(self, hf_config: Any) -> None:
        """Raises if the checkpoint has this format, but cannot be used."""
        self.config = hf_config

    @property
    def needs(self) -> Needs:
        return Needs(kv_cache=self.attends)

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def register(cls) -> None:
        """Teaches the host whatever config and model classes it lacks."""

    def adapt_config(self) -> None:
        """Changes the checkpoint's config before the host chooses a model class for it."""

    def check(self, spec: SpeculativeConfig) -> None:
        """Raises if it does not fit the target or the settings."""

    def weight_name(self, stored_name: str) -> str:
        """One name for each weight, whichever way a checkpoint spells it."""
        return stored_name

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        """What a checkpoint with the weights named in `found` must hold."""
        raise NotImplementedError

    def load_head(self, vllm_config: VllmConfig, target: nn.Module) -> nn.Module | None:
        """Loads a drafter that sits on the target. The proposer loads any other."""
        return None

    def features(self, model: nn.Module, target_states: list[Tensor]) -> Tensor | None:
        """What the model takes beside each token: one for each target row, then one for masks."""
        return None

    def extra_rows(self, num_drafts: int) -> int:
        """How many more rows than the target's a request has in the first pass."""
        if not (self.attends and num_drafts):
            return 0
        return (num_drafts if self.parallel else 1) - self.shift

    def _mask_token(self, key: str, token: object) -> int:
        vocab_size = self.config.get_text_config().vocab_size
        if type(token) is not int or not 0 <= token < vocab_size:
            raise ValueError(
                f"The {self.name} drafter's {key} is {token!r}, which is not a token id from 0 to "
                f"{vocab_size - 1}. Set it in config.json to the mask token used in training."
            )
        return token

    def _check_hidden_size(self, made_for: int, spec: SpeculativeConfig) -> None:
        target = spec.target_model_config
        if made_for != target.get_hidden_size():
            raise ValueError(
                f"The {self.name} drafter was made for a hidden size of {made_for}, but "
                f"{target.model} has {target.get_hidden_size()}. Choose one trained on this target."
            )
