"""LoRA adapters that peft makes, each beside the model that merging it gives."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest


def make(model, folder, number, size=0.05, rank=4, layers="all-linear"):
    """Returns the request and the merged model's path."""
    torch.manual_seed(number)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(loaded, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:  # These start at 0.
                weight.normal_(0, size)
    adapter, merged = (str(Path(folder, f"{it}-{number}")) for it in ("adapter", "merged"))
    adapted.save_pretrained(adapter, save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained(merged)
    return LoRARequest(f"adapter-{number}", number, adapter), merged
