"""Finds a damaged weights file from its header, before anything is loaded."""

import json
import zipfile
from pathlib import Path

from ..conversations.files import LFS_POINTER

# A loader reads the first kind of these that a folder has, so damage to the others does no harm.
KINDS = ("consolidated*.safetensors", "*.safetensors", "*model*.bin")
INDEX = "model.safetensors.index.json"
FIX = "Download it again, or name another folder"


def check(role: str, model: str) -> None:
    """Checks a local folder. The Hub's client checks what it downloads."""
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
