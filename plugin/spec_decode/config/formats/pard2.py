"""PARD-2: a PARD model that can also take the target's features, through a projection.

The projection is in a file of its own. Without the features, the model drafts as PARD does.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....checkpoints import load_weights
from .. import kinds
from ..head_settings import AUX_LAYERS
from .pard import Pard

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import ModelConfig, SpeculativeConfig

    from ..options import Options

PROJECTION_FILE = "warp_model.bin"
WITHOUT_FEATURES = 'set "target_features": false in speculator_options, to run it as plain PARD'


class Pard2(Pard):
    name = "PARD-2"

    def __init__(self, hf_config: Any) -> None:
        """The keys' older names and their defaults are the authors'."""
        super().__init__(hf_config)
        self.scale = self._setting("pard2_scale", "pard_scale", "feat_scale", default=0.02)
        self.feature_size = self._setting("pard2_target_dim", "pard_target_dim", default=4096)
        self.has_bias = self._setting("pard2_proj_bias", "proj_bias", default=False)

    def _setting(self, *keys: str, default: Any) -> Any:
        return next((getattr(self.config, it) for it in keys if hasattr(self.config, it)), default)

    @classmethod
    def recognises(cls, hf_config: Any) -> bool:
        kind = getattr(hf_config, "spd_type", None)
        return kind == "pard2" or bool(getattr(hf_config, "pard2", False))

    def choose_kind(self, options: Options) -> kinds.Kind:
        if options.target_features and self.kind.needs.recurrent:
            raise ValueError(
                "A PARD-2 drafter with recurrent layers cannot take the target's features. Choose "
                f"another drafter, or {WITHOUT_FEATURES}."
            )
        return kinds.FUSED_PARALLEL if options.target_features else self.kind

    def fit_to(self, spec: SpeculativeConfig, options: Options) -> None:
        super().fit_to(spec, options)
        if options.target_features:
            depth = spec.target_model_config.get_total_num_hidden_layers()
            layers = set(self.target_layers(spec.target_model_config)) - {depth}
            self.config.update({AUX_LAYERS: sorted(layers)})

    def target_layers(self, target: ModelConfig) -> list[int]:
        """After how many of the target's layers each feature is taken.

        The config indexes transformers' `hidden_states`, whose last entry follows the final norm.
        """
        listed = self._setting("pard2_target_layers", default=None)
        if not listed:
            raise ValueError(
                "The PARD-2 drafter's config.json has no pard2_target_layers. Add the layers that "
                f"it was trained on, or {WITHOUT_FEATURES}."
            )
        depth, width = target.get_total_num_hidden_layers(), target.get_hidden_size()
        if len(listed) * width != self.feature_size or not all(
            -depth - 1 <= layer <= depth for layer in listed
        ):
            raise ValueError(
                f"The PARD-2 drafter takes {self.feature_size} features from the layers {listed}, "
                f"but {target.model} has {depth} layers of {width}. Choose a drafter trained on "
                f"this target, or {WITHOUT_FEATURES}."
            )
        return [layer % (depth + 1) for layer in listed]

    def projection(self, draft: ModelConfig) -> dict[str, Tensor]:
        """Its `weight` and any `bias`, already scaled."""
        from transformers.utils import cached_file

        try:
            file = cached_file(draft.model, PROJECTION_FILE, revision=draft.revision)
        except OSError as error:
            raise ValueError(
                f"The PARD-2 drafter {draft.model} lacks {PROJECTION_FILE}. Download it again, or "
                f"{WITHOUT_FEATURES}."
            ) from error
        stored, width = load_weights(Path(file), is_safetensors=False), draft.get_hidden_size()
        shapes = {"weight": (width, self.feature_size)} | (
            {"bias": (width,)} if self.has_bias else {}
        )
        for name, shape in shapes.items():
            if getattr(stored.get(f"target_proj.{name}"), "shape", None) != shape:
                raise ValueError(
                    f"The PARD-2 drafter's {file} has no target_proj.{name} of the shape "
                    f"{list(shape)}. Download it again, or correct its config.json."
                )
        return {name: stored[f"target_proj.{name}"].float() * self.scale for name in shapes}
