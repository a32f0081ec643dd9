"""The acceptance rules. `rejection` is vLLM's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ... import ops
from ...runtime import logger
from ..config import spec as draft_spec
from ..config.options import Options

# The last three arguments of `ops.verify`.
TypicalThresholds = tuple[Tensor | None, float, float]
EXACT: TypicalThresholds = None, 0.0, 0.0


class ExactAcceptance(RejectionSampler):
    """Samples each position as plain decoding would, and keeps the drafts that equal the samples.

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
        sampler, states = self.sampler, self.sampler.sampling_states
        logits = sampler.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        samples = None
        if states.temperature.np[idx_mapping_np].any():
            # Never vLLM's fused samplers, whose noise the drafter cannot share.
            samples = gumbel_sample(
                logits,
                expanded_idx_mapping,
                states.temperature.gpu,
                states.seeds.gpu,
                pos,
                apply_temperature=False,
                is_drafting=False,
                use_fp64=sampler.use_fp64_gumbel,
            )
        sampled = pos.new_empty(len(idx_mapping), self.num_speculative_steps + 1)
        num_sampled = cu_num_logits.new_empty(len(idx_mapping))
        thresholds = EXACT if samples is None else self._thresholds(idx_mapping)
        ops.verify(sampled, num_sampled, logits, draft_sampled, cu_num_logits, samples, *thresholds)
        return logits, sampled, num_sampled

    def _thresholds(self, idx_mapping: Tensor) -> TypicalThresholds:
        return EXACT


class TypicalAcceptance(ExactAcceptance):
    """Also keeps a draft that the target finds likely enough (arXiv:2401.10774)."""

    def __init__(self, *args: Any, options: Options) -> None:
        super().__init__(*args)
        self.options = options
        logger.warning(
            "Typical acceptance changes the distribution of sampled text. Greedy requests are "
            'unaffected. For the target\'s own distribution, set "acceptance": "exact".'
        )

    def _thresholds(self, idx_mapping: Tensor) -> TypicalThresholds:
        is_sampled = self.sampler.sampling_states.temperature.gpu[idx_mapping] > 0
        return is_sampled, self.options.posterior_threshold, self.options.posterior_alpha


def choose(vllm_rule: RejectionSampler, spec: SpeculativeConfig, device: torch.device) -> Any:
    """A method that vLLM serves itself gets the default rule."""
    found = draft_spec.find(spec)
    options = found.options if found else Options.parse(spec, {})
    if options.acceptance == "typical":
        return TypicalAcceptance(vllm_rule.sampler, spec, device, options=options)
    if options.acceptance == "exact":
        return ExactAcceptance(vllm_rule.sampler, spec, device)
    return vllm_rule
