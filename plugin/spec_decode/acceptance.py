"""The acceptance rule."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from .. import ops


class ExactAcceptance(RejectionSampler):
    """Samples every row as plain decoding would, and keeps the drafts that equal the samples.

    A sample depends only on its logits, seed and position, so no drafter can change the text.
    """

    def _verify(
        self,
        logits: Tensor,
        draft_logits: object,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        samples, processed_logits = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
            return_logprobs=True,
        )
        sampled = samples.new_empty(len(idx_mapping), self.num_speculative_steps + 1)
        num_sampled = samples.new_empty(len(idx_mapping), dtype=torch.int32)
        ops.accept_matching(sampled, num_sampled, samples, draft_sampled, cu_num_logits)
        return processed_logits, sampled, num_sampled
