"""vLLM's classic rejection rule. One function replaces its four kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .implementation import Array, replaces, spans
from .sampling import noise

WORD = 0xFFFFFFFF
UNIFORM_STEP = np.float32(4.6566127342e-10)


def _uniform(seed: int, position: int) -> np.floating:
    """Triton's `rand`: 31 bits of the first word of Philox 4x32-10."""
    counter, keys = (position & WORD, position >> 32, 0, 0), (seed & WORD, seed >> 32 & WORD)
    for _ in range(10):
        a, b = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = b >> 32 ^ counter[1] ^ keys[0], b & WORD, a >> 32 ^ counter[3] ^ keys[1], a & WORD
        keys = keys[0] + 0x9E3779B9 & WORD, keys[1] + 0xBB67AE85 & WORD
    return np.float32(max(1, min(counter[0], counter[0] ^ WORD))) * UNIFORM_STEP


def _probabilities(logits: Tensor) -> Array:
    return logits.softmax(0, dtype=torch.float32).numpy()


def _choose(
    logits: Tensor, draft: int, draft_logits: Tensor | None, seed: int, position: int, double: bool
) -> tuple[int, bool]:
    """The token, and whether it is the draft. A draft with no logits was greedy: q is 1."""
    scores = logits.float().numpy()
    if draft >= 0:
        p = _probabilities(logits)
        q = np.arange(len(p)) == draft if draft_logits is None else _probabilities(draft_logits)
        if p[draft] > _uniform(seed, position) * q[draft]:
            return draft, True
        if (p > q).any():  # Otherwise p equals q but for rounding, so sample from p.
            with np.errstate(divide="ignore"):
                scores = np.log(np.maximum(p - q, 0))
    return int((scores + noise(seed, position, len(scores), double)).argmax()), False


@replaces(
    "gpu.spec_decode.rejection_sampler_utils.rejection_sample",
    ignores="expanded_idx_mapping expanded_local_pos skip_masked_vocab_blocks draft_temperature "
    "synthetic_conditional_rates use_block_verification contexts watermarking watermark_key "
    "watermarking_skip_mask fly_window_size fly_entropy_threshold fly_entropy_top_k",
)
def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    use_fp64: bool = False,
) -> tuple[Tensor, Tensor]:
    sampled = np.full((len(idx_mapping), num_speculative_steps + 1), -1)
    for tokens, req_index, rows in zip(
        sampled, idx_mapping.tolist(), spans(cu_num_logits.numpy(), len(idx_mapping)), strict=True
    ):
        own_temperature, own_seed = float(temperature[req_index]), int(seed[req_index])
        for depth, draft in enumerate([*draft_sampled[rows].tolist()[1:], -1]):
            row = rows.start + depth
            if own_temperature == 0:
                tokens[depth] = target_logits[row].argmax()
                accepted = tokens[depth] == draft
            else:
                scaled = None
                if draft_logits_cache is not None and draft >= 0:
                    scaled = draft_logits_cache.values[req_index, depth].float() / own_temperature
                tokens[depth], accepted = _choose(
                    target_logits[row], draft, scaled, own_seed, int(pos[row]), use_fp64
                )
            if not accepted:
                break
    return torch.from_numpy(sampled), torch.from_numpy((sampled >= 0).sum(1, dtype=np.int32))
