"""Sampling options, samples and log-probabilities."""

import inspect
from types import SimpleNamespace

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu import structured_outputs
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import (
    bad_words,
    gumbel,
    logit_bias,
    logprob,
    min_p,
    penalties,
    prompt_logprob,
    thinking_budget,
)

from tests.ut.host_kernel_cases.common import CPU, VOCAB, case, int32, ints, step


@case
def temperature_and_min_p():
    s = step()
    gumbel.apply_temperature(s.logits, s.row_states, torch.tensor([9, 0, 1, 9, 0.7, 2]))
    scaled = s.logits.clone()
    min_p.apply_min_p(s.logits, s.row_states, torch.tensor([0, 0.5, 1, 0, 0.01, 0]))
    return [scaled, s.logits]


@case
def repetition_penalties():
    s = step()
    s.all_token_ids[:, :5] = int32([31, 32, 63, VOCAB - 1, 31])
    masks, counts = ints(99, 6, -(-VOCAB // 32)), ints(9, 6, VOCAB)
    penalties.bincount(s.states, s.all_token_ids, s.prompt_lens, s.prefill_lens, masks, counts, 30)
    strengths = torch.tensor([[1, 0.8, 1, 1, 1.3, 1], [0, 0, 0, 0, 0.4, -0.2], [0, 0, 0, 0, 1, 2]])
    penalties.apply_penalties(s.logits, s.row_states, s.inputs, s.depths, *strengths, masks, counts)
    return [masks, counts, s.logits]


@case
def biases_and_min_tokens():
    s = step()
    tokens = torch.stack([torch.randperm(VOCAB)[:8] for _ in range(6)]).int()
    logit_bias.apply_logit_bias(
        s.logits,
        s.row_states,
        s.positions[s.logits_indices],
        int32([0, 2, 0, 0, 0, 2]),
        tokens,
        int32([0, 0, 3, 0, 8, 1]),
        tokens,
        torch.randn(6, 8),
        int32([0, 99, 0, 0, 23, 14]),
        int32([0, 3, 3, 0, 2, 3]),
        int32([0, 0, 0, 0, 1, 1]),
        tokens,
        check_all_masked_rows=True,
    )
    return [s.logits]


@case
def forbidden_words():
    s = step()
    words = ints(3, 6, 40)
    starts = int32([0, 1, 3, 5, 7, 10, 13, 16, 19, 39]).repeat(6, 1)
    words[:, starts[0, 1:] - 1] = torch.arange(10, 19, dtype=torch.int32)
    bad_words.apply_bad_words(
        s.logits,
        s.row_states,
        words,
        starts,
        int32([0, 9, 0, 0, 9, 6]),
        s.all_token_ids,
        s.prompt_lens,
        s.total_lens,
        s.inputs,
        s.depths,
        9,
    )
    return [s.logits]


@case
def grammar():
    s = step()
    logits, masks = s.logits.half(), ints(2**32, 8, -(-VOCAB // 32), dtype=torch.int64).int()
    worker = structured_outputs.StructuredOutputsWorker
    known = {"max_num_logits": 16, "vocab_size": VOCAB, "device": CPU, "mask_stride": 4}
    worker(*map(known.get, inspect.signature(worker).parameters)).apply_grammar_bitmask(
        logits,
        SimpleNamespace(req_ids=list("abcd"), cu_num_logits=s.cu_num_logits),
        ["c", "b"],
        masks.numpy(),
    )
    return [logits]


@case
def thinking():
    s, outputs = step(), []
    found = [int32([fill] * 6) for fill in (-1, -1, 0)]
    for _ in range(4):
        logits = torch.zeros(10, 8)
        thinking_budget.apply_thinking_budget(
            logits,
            s.states,
            s.row_states,
            int32([0, 0, -1, 0, 2, 1]),
            s.all_token_ids,
            s.total_lens,
            s.inputs,
            s.depths,
            *found,
            int32([0, 1]),
            int32([2, 2]),
            int32([1, 2, 5]),
        )
        outputs += [logits, *(tensor.clone() for tensor in found)]
        s.total_lens += 3
    return outputs


@case
def sampling():
    s = step()
    s.logits[:, ::3] = -torch.inf
    s.logits[4, [7, 1050]] = 50  # A greedy tie.
    s.row_states[3] = -1
    seeds = torch.randint(-(2**63), 2**63 - 1, (6,))
    shared = s.row_states, torch.tensor([1, 0, 1, 1, 0.7, 5]), seeds, s.positions[s.logits_indices]
    return [
        gumbel.gumbel_sample(s.logits, *shared, False, False),
        gumbel.gumbel_sample(s.logits.half(), *shared, True, False),
        gumbel.gumbel_sample(s.logits, *shared, True, True, bias=torch.randn(10, VOCAB)),
        gumbel.gumbel_sample(s.logits, *shared, True, False, use_fp64=True),
    ]


@case
def top_k_and_top_p():
    s = step()
    s.logits[:, ::3] = -torch.inf
    k, p = 1 + ints(60, 10), torch.rand(10)
    k[::3], p[::4] = VOCAB, 1
    apply = topk_topp_sampler.apply_top_k_top_p
    return [apply(s.logits.clone(), *limits) for limits in ((k, None), (None, p), (k, p))]


@case
def log_probabilities():
    s = step()
    s.logits[:, 5] = -torch.inf
    sampled = 6 + ints(99, 10, dtype=torch.int64)
    requested = SimpleNamespace(
        num_token_ids=SimpleNamespace(gpu=int32([0, 4, 0, 0, 1, 0])),
        token_ids=SimpleNamespace(gpu=ints(VOCAB, 6, 4)),
    )
    results = [
        logprob.compute_topk_scores(s.logits.half(), 3, sampled),
        logprob.compute_topk_scores(s.logits, 2, sampled, None, requested, s.row_states, 4),
        logprob.compute_topk_scores(s.logits, 0, sampled, None, requested, s.row_states, 4),
    ]
    following = prompt_logprob.get_prompt_logprobs_token_ids(
        16, s.query_start_loc, s.states, s.num_computed, ints(VOCAB, 6, 40)
    )
    return [following, *(tensor for result in results for tensor in result[:3])]


@case
def nan_counts():
    logits = step().logits
    return [get_num_nans(logits.masked_fill(logits > 7, torch.nan))]
