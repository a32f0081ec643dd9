"""Tells a local path that is not a model, which vLLM would take for a name on the Hub."""

import shlex
from pathlib import Path


def check_path(role: str, model: object) -> None:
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
