"""The MLP speculator's model. It is whole on every device, so it needs no collective."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear

from ...config.formats.mlp import Mlp

EPSILON = 1e-6


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=EPSILON).to(x.dtype)


class ShiftedNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(size))

    def forward(self, x: Tensor) -> Tensor:
        return _rms(x) * self.weight + self.bias


class MlpSpeculator(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        spec = vllm_config.speculative_config
        self.format = Mlp(spec.draft_model_config.hf_config)
        config, inner = self.format.config, self.format.inner_size

        def stages(part: str, make: Callable[[int], nn.Module]) -> nn.ModuleList:
            owners = [self.format.owner(part, i) for i in range(spec.num_speculative_tokens)]
            modules = {owner: make(owner) for owner in sorted(set(owners))}
            return nn.ModuleList(modules[owner] for owner in owners)

        def linear(name: str, inputs: int, outputs: int) -> nn.Module:
            return ReplicatedLinear(
                inputs, outputs, bias=False, prefix=f"{prefix}.{name}", return_bias=False
            )

        self.emb = stages("emb", lambda _: nn.Embedding(config.vocab_size, inner))
        self.proj = stages(
            "proj", lambda i: linear(f"proj.{i}", inner if i else config.emb_dim, inner)
        )
        self.ln = stages("ln", lambda _: ShiftedNorm(inner))
        self.head = stages("head", lambda i: linear(f"head.{i}", inner, config.vocab_size))
        # The target's state has half the weight by the last stage. The norm undoes a common scale.
        state_weight = 0.5 ** (0.5 / config.n_predict)
        self.token_weight = ((1 - state_weight**2) * inner / 2) ** 0.5 / state_weight

    def forward(self, input_ids: Tensor, state: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """Returns the logits of the token after `input_ids`, and the next stage's state."""
        if stage == 0 and self.format.config.scale_input:
            state = _rms(state) * 0.5**0.5
        mixed = self.proj[stage](state).add(self.emb[stage](input_ids), alpha=self.token_weight)
        state = F.gelu(self.ln[stage](mixed))
        return self.head[stage](state), state

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        parameters = dict(self.named_parameters())
        for name, weight in weights:
            # Stages beyond the number of drafts are not built.
            if (parameter := parameters.get(self.format.weight_name(name))) is not None:
                parameter.data.copy_(weight)
