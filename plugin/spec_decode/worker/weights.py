"""Checks a drafter's checkpoint before anything is loaded.

vLLM's loader leaves a missing matrix uninitialised and trims one that is too large. Neither
would change the text, so the only sign would be a server that is slower than it should be.
"""

import re
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_draft_load_config

from ...checkpoints import load_weights
from ..config.formats import Format
from ..config.formats.base import Shapes

FIX = "Download it again, or correct its config.json"


def check(drafter: Format, vllm_config: VllmConfig) -> None:
    draft = vllm_config.speculative_config.draft_model_config
    loader = get_model_loader(get_draft_load_config(vllm_config))
    if draft.quantization or not isinstance(loader, DefaultModelLoader):
        return  # These have layouts of their own, or no files at all.
    found = {drafter.weight_name(name): shape for name, shape in _read(loader, draft).items()}
    expected = drafter.weight_shapes(found)
    if missing := [name for name in expected if name not in found]:
        names = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
        raise ValueError(f"The {drafter.name} drafter {draft.model} lacks {names}. {FIX}.")
    for name, shape in expected.items():
        if _squeezed(found[name]) != _squeezed(shape):
            raise ValueError(
                f"In the {drafter.name} drafter {draft.model}, {name} has the shape "
                f"{list(found[name])}, but its config implies {list(shape)}. {FIX}."
            )


def check_mtp(vllm_config: VllmConfig) -> None:
    """Fine-tuning and quantization tools often leave out the head that the config names."""
    spec, target = vllm_config.speculative_config, vllm_config.model_config
    draft, loader = spec.draft_model_config, get_model_loader(get_draft_load_config(vllm_config))
    if (spec.method, draft.model) != ("mtp", target.model) or not isinstance(
        loader, DefaultModelLoader
    ):
        return
    # A head has one of these names, or is the layer after the target's last.
    depth = target.get_total_num_hidden_layers()
    own = re.compile(rf"mtp|next_?n|multi_token|draft|(?<!experts)\.{depth}\.", re.I)
    if not any(map(own.search, _read(loader, draft))):
        raise ValueError(
            f"The config of {target.model} names an MTP head, but its weights were saved without "
            'it. Serve a checkpoint that has the MTP head, or set "model" to another drafter, '
            'such as "suffix", with "method": "volley".'
        )


def _read(loader: DefaultModelLoader, draft: ModelConfig) -> Shapes:
    try:
        _, files, is_safetensors, _ = loader._prepare_weights(
            draft.model, None, draft.revision, True, None
        )
    except RuntimeError as error:
        raise ValueError(
            f"The drafter {draft.model} has no weights in the load format "
            f"{loader.load_config.load_format!r}. If its files have another format, add "
            '"draft_load_config": {"load_format": "auto"} to the speculative config.'
        ) from error
    shapes: Shapes = {}
    for file in files:
        tensors = load_weights(Path(file), is_safetensors)
        shapes |= {name: tuple(it.shape) for name, it in tensors.items()}
    return shapes


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
