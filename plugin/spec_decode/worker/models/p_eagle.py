"""vLLM's EAGLE-3 models, keeping the `mask_hidden` that their loaders drop."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.qwen3_eagle3 import Eagle3Qwen3ForCausalLM


def _add_mask(head: Any) -> None:
    width = head.model.fc_input_size if head.model.use_aux_hidden_state else head.config.hidden_size
    head.register_buffer("mask_hidden", torch.zeros(1, width), persistent=False)


def _take_mask(head: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if name == "mask_hidden":
            head.mask_hidden.copy_(weight.reshape(1, -1))
        elif name == "d2t":  # Each draft token's offset to its id in the target's vocabulary.
            ids = weight + torch.arange(len(weight), device=weight.device)
            if ids.min() < 0 or ids.max() >= head.config.vocab_size:
                raise ValueError(
                    "The P-EAGLE drafter's d2t maps tokens outside its vocabulary of "
                    f"{head.config.vocab_size}. Download it again, or correct its config.json."
                )
            if head.draft_id_to_target_id is not None:
                yield name, weight
        elif not name.startswith("verifier_"):  # Training keeps these copies of the target's.
            yield name, weight


class PEagleLlamaForCausalLM(Eagle3LlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _add_mask(self)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(_take_mask(self, weights))


class PEagleQwen3ForCausalLM(Eagle3Qwen3ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _add_mask(self)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(_take_mask(self, weights))
