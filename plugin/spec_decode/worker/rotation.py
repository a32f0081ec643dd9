"""Lets a draft head read a target whose hidden states were rotated for quantization (QuaRot).

ModelSlim multiplies the residual stream by an orthogonal matrix, which it saves beside the weights.
A head was trained before that, so it gets the states, the embedding and the LM head turned back.
The last norm's gain has been merged into the LM head, and is not saved: a head that shares that
layer, or takes the states after that norm, is off by that gain.
"""

import copy
import dataclasses

import safetensors.torch
import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, get_hf_file_to_dict

from ...checkpoints import MODELSLIM_DESCRIPTION
from .step import DraftContext


class Rotation:
    def __init__(self, matrix: Tensor) -> None:
        self.inverse = matrix.T

    @classmethod
    def of(cls, target: ModelConfig, device: torch.device) -> "Rotation | None":
        if target.quantization != "ascend":
            return None
        source = target.model, target.revision
        entry = get_hf_file_to_dict(MODELSLIM_DESCRIPTION, *source)
        for key in "optional", "quarot", "rotation_map", "global_rotation":
            if not (entry := (entry or {}).get(key)):
                return None
        if (stored := get_hf_file_bytes(entry, *source)) is None:
            raise ValueError(
                f"The target {target.model} is rotated, and lacks {entry}, which a draft head "
                "needs. Download it again, or choose a drafter that is a language model."
            )
        matrix = safetensors.torch.load(stored)["global_rotation"]
        return cls(matrix.to(target.dtype).to(device))

    def give_own_layers(self, head: nn.Module, target: nn.Module) -> None:
        """In place of the embedding and the LM head, where the head shares the target's."""
        shared = set(map(id, target.modules()))
        for owner in list(head.modules()):
            for name, layer in list(owner.named_children()):
                if isinstance(layer, VocabParallelEmbedding) and id(layer) in shared:
                    setattr(owner, name, own := copy.copy(layer))
                    own._parameters = dict(layer._parameters)
                    own.weight = nn.Parameter(layer.weight @ self.inverse, requires_grad=False)

    def turn_back(self, context: DraftContext) -> DraftContext:
        inner = context.aux_hidden_states and [
            it @ self.inverse for it in context.aux_hidden_states
        ]
        last = context.hidden_states @ self.inverse
        return dataclasses.replace(context, hidden_states=last, aux_hidden_states=inner)
