"""The two forms of an adapted drafter: a small delta, and the checkpoint made from it.

python -m vllm_volley.adapt.checkpoint DELTA FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..spec_decode.config.token_map import ADDED_TOKENS
from .student import Student


def save_delta(student: Student, delta: Path) -> None:
    """A peft adapter in float16, the mask token with its embedding, and any added rows."""
    delta.mkdir(exist_ok=True)
    student.model.active_peft_config.save_pretrained(delta)
    weights = get_peft_model_state_dict(student.model, save_embedding_layers=False)
    halved = {name: weight.half().cpu() for name, weight in weights.items()}
    save_file(halved, delta / "adapter_model.safetensors")
    if student.mask_token is not None:
        mask = {"token": torch.tensor(student.mask_token), "embedding": student.mask.data.cpu()}
        save_file(mask, delta / "mask.safetensors")
    if student.added:
        rows = {"embedding": student.rows.data.cpu(), "head": student.head_rows.data.cpu().clone()}
        texts = json.dumps([row.text.hex() for row in student.added])
        save_file(rows, delta / "rows.safetensors", {"texts": texts})


def merge(delta: Path, out: Path) -> None:
    """Writes the checkpoint. config.json is moved in last, so a folder with one is whole."""
    if (out / "config.json").exists():
        raise ValueError(f"{out} already holds a finished model. Choose another folder.")
    draft = PeftConfig.from_pretrained(str(delta)).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(draft, dtype="auto")
    dtype = base.dtype
    model = PeftModel.from_pretrained(base.float(), delta, torch_device="cpu").merge_and_unload()
    if (delta / "mask.safetensors").exists():
        mask = load_file(delta / "mask.safetensors")
        model.get_input_embeddings().weight.data[mask["token"]] = mask["embedding"]
        model.config.update({"spd_type": "pard", "pard_token": int(mask["token"])})
    if (delta / "rows.safetensors").exists():
        _add_rows(model, delta / "rows.safetensors")

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as staging:
        model.to(dtype).save_pretrained(staging)
        AutoTokenizer.from_pretrained(draft).save_pretrained(staging)
        for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == "config.json"):
            # safetensors makes its files readable by their owner alone.
            shutil.copymode(Path(staging, "config.json"), file)
            file.replace(out / file.name)


def _add_rows(model: Any, file: Path) -> None:
    with safe_open(file, "pt") as rows:
        texts, first = (
            json.loads(rows.metadata()["texts"]),
            len(model.get_input_embeddings().weight),
        )
        model.resize_token_embeddings(first + len(texts), mean_resizing=False)
        model.get_input_embeddings().weight.data[first:] = rows.get_tensor("embedding")
        model.get_output_embeddings().weight.data[first:] = rows.get_tensor("head")
    model.config.update({ADDED_TOKENS: [*getattr(model.config, ADDED_TOKENS, ()), *texts]})


if __name__ == "__main__":
    merge(*map(Path, sys.argv[1:]))
