"""Says what is wrong with a checkpoint's files: a path that is no model, or damaged weights.

Every vLLM process and the `volley` command import this, so torch and safetensors are imported late.
"""

import json
import pickle
import shlex
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from .disk import LFS_POINTER

if TYPE_CHECKING:
    from torch import Tensor

# A loader reads the first kind of these that a folder has, so damage to the others does no harm.
KINDS = ("consolidated*.safetensors", "*.safetensors", "*model*.bin")
INDEX = "model.safetensors.index.json"
# It gives the scheme of each tensor. ModelSlim's config.json says nothing of quantization.
MODELSLIM_DESCRIPTION = "quant_model_description.json"
FIX = "Download it again, or name another folder"


def check_path(role: str, model: object) -> None:
    """Refuses a local path that is not a model, which vLLM would take for a name on the Hub."""
    path = Path(str(model))
    if str(model).lower().endswith(".gguf") or (
        any(path.glob("*.gguf")) and not (path / "config.json").exists()
    ):
        raise ValueError(
            f"The {role} {model} is in the GGUF format, which Volley does not read. Name the "
            "model's safetensors checkpoint instead."
        )
    if path.is_file():
        raise ValueError(f"The {role} {model} is a file. Name its folder, {path.parent}, instead.")
    if (path / "mask.safetensors").exists() and not (path / "config.json").exists():
        merged = f"{path.resolve().name}-merged"
        command = shlex.join(
            ["python", "-m", f"{__package__}.adapt.checkpoint", str(model), merged]
        )
        raise ValueError(
            f"The {role} {model} is only an adapted drafter's difference from its base model. Run "
            f"`{command}`, and name {merged} instead."
        )


def check_weights(role: str, model: str) -> None:
    """Checks the headers in a local folder. The Hub's client checks what it downloads."""
    folder = Path(model)
    files = next(filter(None, (sorted(folder.glob(kind)) for kind in KINDS)), [])
    if (index := folder / INDEX).exists() and files and not files[0].match(KINDS[0]):
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError):
            raise ValueError(f"The {role}'s file {index} is damaged. {FIX}.") from None
        files = [folder / name for name in sorted(shards)]
    for file in files:
        if problem := _problem(file):
            raise ValueError(f"The {role}'s weights file {file} {problem}.")


def load_weights(file: Path, is_safetensors: bool, role: str = "drafter") -> dict[str, "Tensor"]:
    """Safetensors files are mapped, not read. Others go through torch's weights-only loader."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        if "Unsupported global" in str(error):
            problem = (
                "is a pickle that holds more than tensors. Volley does not run those. Use a copy "
                "in safetensors format"
            )
        else:
            problem = _problem(file) or f"is cut short or damaged. {FIX}"
        raise ValueError(f"The {role}'s weights file {file} {problem}.") from None


def _problem(file: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    if not file.exists():
        return f"is missing. {FIX}"
    with file.open("rb") as stream:
        start = stream.read(len(LFS_POINTER))
    if not start:
        return f"is empty. {FIX}"
    if start == LFS_POINTER:
        return f"is a Git LFS pointer, not the weights. Run `git lfs pull` in {file.parent}"
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "numpy")  # It compares the header with the file's size.
        elif start.startswith(b"PK"):  # torch.save writes a zip file, whose directory is last.
            zipfile.ZipFile(file).close()
    except (SafetensorError, zipfile.BadZipFile) as error:
        return f"is cut short or damaged ({error}). {FIX}"
    return None
