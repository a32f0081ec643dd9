"""Turns a drafter's logits into drafts, in the way that suits the acceptance rule."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

# Beyond any real logit, and finite at the lowest temperature.
LIMIT = 1e4
NO_REQUESTS = np.zeros(0, int)


class DraftSampler:
    """
    exact: with the noise that the target will draw, so that the two agree far more often.
    rejection: with noise of its own. The rule then needs the logits, which `draft_logits` holds.
    typical: the likeliest token.
    """

    def __init__(self, rule: str, vllm_config: VllmConfig, device: torch.device) -> None:
        target, max_num_reqs = vllm_config.model_config, vllm_config.scheduler_config.max_num_seqs
        self.rule = rule
        self.vocab_size, self.use_fp64 = target.get_vocab_size(), target.use_fp64_gumbel
        # A graph replays `sample`, so its inputs are copied to buffers that never move. A request
        # index of -1 marks a row that only pads a graph, or belongs to a dummy run.
        self.req_indices = torch.full((max_num_reqs,), -1, device=device)
        self.temperature = torch.zeros(max_num_reqs, dtype=torch.float32, device=device)
        self.seeds = torch.zeros_like(self.req_indices)
        self.host_indices, self.has_settings = NO_REQUESTS, False
        self.draft_logits = None
        if rule == "rejection":  # With one more row, for index -1.
            shape = max_num_reqs + 1, vllm_config.num_speculative_tokens, self.vocab_size
            self.draft_logits = DraftLogitsCache(
                *shape, dtype=target.head_dtype, fill=0, device=device
            )

    def expect_new_request(self) -> None:
        self.has_settings = False

    def clear(self) -> None:
        """Makes every row a spare one."""
        self._set_indices(NO_REQUESTS)

    def begin(self, req_indices: np.ndarray, temperature: Tensor, seeds: Tensor) -> None:
        """Takes a step's requests. The other two are indexed by request index.

        From one decoding step to the next, there is mostly nothing to copy.
        """
        self._set_indices(req_indices)
        self.take_settings(temperature, seeds)

    def take_settings(self, temperature: Tensor, seeds: Tensor) -> None:
        if not self.has_settings:
            if self.rule != "typical":
                self.temperature.copy_(temperature)
            self.seeds.copy_(seeds)
            self.has_settings = True

    def _set_indices(self, indices: np.ndarray) -> None:
        if not np.array_equal(indices, self.host_indices):
            self.host_indices, padded = indices, np.full(len(self.req_indices), -1)
            padded[: len(indices)] = indices
            async_tensor_h2d(padded, out=self.req_indices)

    def sample(
        self,
        logits: Tensor,
        positions: Tensor,
        first: Tensor | int,
        req_indices: Tensor | None = None,
    ) -> Tensor:
        """Returns the drafts from number `first` on, which the target will sample at `positions`.

        positions: [requests, drafts], like the result. logits has a row for each.
        req_indices: in place of those that `begin` took.
        """
        indices = (self.req_indices if req_indices is None else req_indices)[: len(positions), None]
        logits = logits[:, : self.vocab_size]
        if (cache := self.draft_logits) is not None:
            logits = self._distribution(logits).to(cache.values.dtype)
            columns = first + torch.arange(positions.shape[1], device=positions.device)
            cache.values[indices, columns] = logits.unflatten(0, positions.shape)
        tokens = gumbel_sample(
            logits,
            indices.expand_as(positions).flatten().contiguous(),
            self.temperature,
            self.seeds,
            positions.flatten().contiguous(),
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
