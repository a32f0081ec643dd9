"""Checks a drafter's checkpoint before anything is loaded.

The host's loader leaves a missing matrix uninitialised and trims one that is too large. Neither
would change the text, so the only sign would be a server that is slower than it should be.
"""

import pickle

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_draft_load_config

from .formats import Format

FIX = "Download it again, or correct its config.json"


def check(drafter: Format, vllm_config: VllmConfig) -> None:
    draft = vllm_config.speculative_config.draft_model_config
    loader = get_model_loader(get_draft_load_config(vllm_config))
    if draft.quantization or not isinstance(loader, DefaultModelLoader):
        return  # These have layouts of their own, or no files at all.
    try:
        # Safetensors files are mapped, not read. Others go through torch's weights-only loader.
        found = {
            drafter.weight_name(name): tuple(weight.shape)
            for name, weight in loader.get_all_weights(draft, None)
        }
    except pickle.UnpicklingError:
        raise ValueError(
            f"The drafter {draft.model} has a pickled file that holds more than tensors. Volley "
            "does not run those. Use a copy of it in safetensors format."
        ) from None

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


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
