"""IBM's MLP speculator (arXiv:2404.19124): one small stage for each draft, and no KV cache."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from .. import kinds
from .base import MODELS, Format, Shapes, check_hidden_size

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import SpeculativeConfig, VllmConfig

    from ..options import Options

ARCHITECTURE = "MLPSpeculatorPreTrainedModel"


class MlpSpeculatorConfig(PreTrainedConfig):
    """The defaults are the authors'."""

    model_type = "mlp_speculator"
    attribute_map: ClassVar[dict[str, str]] = {"hidden_size": "emb_dim"}

    vocab_size: int = 32000
    emb_dim: int = 4096
    inner_dim: int = 0
    n_predict: int = 3
    tie_weights: bool = False
    scale_input: bool = False


class Mlp(Format):
    name = "MLP"
    kind = kinds.STATELESS

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        self.max_drafts = hf_config.n_predict
        self.inner_size = hf_config.inner_dim or hf_config.emb_dim

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        return hf_config.model_type == MlpSpeculatorConfig.model_type

    @classmethod
    def register(cls) -> None:
        from vllm import ModelRegistry

        AutoConfig.register(MlpSpeculatorConfig.model_type, MlpSpeculatorConfig, exist_ok=True)
        ModelRegistry.register_model(ARCHITECTURE, f"{MODELS}.mlp:MlpSpeculator")

    def adapt_config(self) -> None:
        self.config.architectures = [ARCHITECTURE]

    def fit_to(self, spec: SpeculativeConfig, options: Options) -> None:
        check_hidden_size(self.name, self.config.emb_dim, spec.target_model_config)
        if spec.num_speculative_tokens > self.config.n_predict:
            raise ValueError(
                f"num_speculative_tokens is {spec.num_speculative_tokens}, but the MLP drafter has "
                f"only {self.config.n_predict} stages (n_predict). Lower it, or leave it out."
            )

    def owner(self, part: str, stage: int) -> int:
        """The first stage that has this stage's weights. Stage 0 never shares its projection."""
        return min(stage, 1 if part == "proj" else 0) if self.config.tie_weights else stage

    def weight_name(self, stored_name: str) -> str:
        match stored_name.removeprefix("speculator.").split("."):
            case [part, stage, kind] if stage.isdigit():
                return f"{part}.{self.owner(part, int(stage))}.{kind}"
        return stored_name

    def weight_shapes(self, found: Collection[str]) -> Shapes:
        inner, vocab = self.inner_size, self.config.vocab_size
        return {
            self.weight_name(name): shape
            for i in range(self.config.n_predict)
            for name, shape in (
                (f"emb.{i}.weight", (vocab, inner)),
                (f"proj.{i}.weight", (inner, inner if i else self.config.emb_dim)),
                (f"ln.{i}.weight", (inner,)),
                (f"ln.{i}.bias", (inner,)),
                (f"head.{i}.weight", (vocab, inner)),
            )
        }

    def load_head(self, vllm_config: VllmConfig, target: nn.Module) -> nn.Module:
        from vllm.model_executor.model_loader import get_model
        from vllm.model_executor.model_loader.utils import get_draft_load_config

        return get_model(
            vllm_config=vllm_config,
            model_config=vllm_config.speculative_config.draft_model_config,
            prefix="draft_model",
            load_config=get_draft_load_config(vllm_config),
        )
