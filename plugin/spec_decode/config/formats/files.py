"""Opens one file of weights, or says what is wrong with it."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

LFS_POINTER = b"version https://git-lfs"


def load(file: Path, is_safetensors: bool, role: str = "drafter") -> dict[str, torch.Tensor]:
    """Safetensors files are mapped, not read. Others go through torch's weights-only loader."""
    try:
        return load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        with file.open("rb") as stream:
            is_pointer = stream.read(len(LFS_POINTER)) == LFS_POINTER
        if is_pointer:
            problem = "is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder"
        elif "Unsupported global" in str(error):
            problem = (
                "is a pickle that holds more than tensors. Volley does not run those. Use a copy "
                "in safetensors format"
            )
        else:
            problem = f"is damaged or cut short ({file.stat().st_size} bytes). Download it again"
        raise ValueError(f"The {role}'s file {file} {problem}.") from None
