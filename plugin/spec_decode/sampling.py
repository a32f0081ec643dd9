"""Turns a drafter's logits into drafts, in the way that suits the acceptance rule."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

# Beyond any real logit, and finite at the lowest temperature.
LIMIT = 1e4


class DraftSampler:
    """
    exact: with the noise that the target will draw, so that the two agree far more often.
    rejection: with noise of its own. The rule then needs the logits, which `kept` holds.
    typical: the likeliest token.
    """

    def __init__(self, rule: str, vllm_config: VllmConfig, device: torch.device) -> None:
        # One more, for state -1: the requests that only pad a graph.
        target, num_states = vllm_config.model_config, vllm_config.scheduler_config.max_num_seqs + 1
        self.rule = rule
        self.vocab_size, self.use_fp64 = target.get_vocab_size(), target.use_fp64_gumbel
        self.kept = None
        if rule == "rejection":
            shape = num_states, vllm_config.num_speculative_tokens, self.vocab_size
            self.kept = DraftLogitsCache(*shape, dtype=target.head_dtype, fill=0, device=device)

    def __call__(
        self,
        states: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        logits: Tensor,
        positions: Tensor,
        first: Tensor | int,
    ) -> Tensor:
        """Returns drafts `first` onwards, which the target will sample at `positions`.

        positions: [requests, drafts], like the result. logits has a row for each.
        """
        logits = logits[:, : self.vocab_size]
        rows = states[:, None].expand_as(positions).flatten()
        if self.kept is not None:
            logits = self._distribution(logits).to(self.kept.values.dtype)
            columns = first + torch.arange(positions.shape[1], device=positions.device)
            self.kept.values[states[:, None], columns] = logits.unflatten(0, positions.shape)
        tokens = gumbel_sample(
            logits,
            rows,
            torch.zeros_like(temperature) if self.rule == "typical" else temperature,
            seeds,
            positions.flatten(),
            apply_temperature=True,
            is_drafting=self.rule != "exact",
            use_fp64=self.use_fp64,
        )
        # A device's argmax over NaN may name any token, or none.
        return tokens.clamp(0, logits.shape[1] - 1).view_as(positions)

    def _distribution(self, logits: Tensor) -> Tensor:
        """A proper one over the target's vocabulary, whatever the drafter gave."""
        logits = logits.nan_to_num(0).clamp(-LIMIT, LIMIT)
        return F.pad(logits, (0, self.vocab_size - logits.shape[1]), value=-torch.inf)
