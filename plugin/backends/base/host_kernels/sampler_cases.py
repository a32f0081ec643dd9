"""Drives the sampler's kernels through vLLM's own launchers, with the same inputs on any device.

Each case returns the tensors to compare. The tests compare the CPU's with those of vLLM's kernels,
and `volley doctor` compares an NPU's with the CPU's.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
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
from vllm.v1.worker.gpu.spec_decode import rejection_sampler


class Step:
    """Four requests in six rows: a verification, a decode, a padded prompt end and a chunk.

    Random values come from the host's generator, so that a seed means the same on every device.
    """

    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self.device, self.vocab_size = device, vocab_size
        self.states = self.tensor([4, 1, 5, 2])
        self.query_start_loc = self.int32([0, 4, 5, 9, 16])
        self.cu_num_logits = self.int32([0, 4, 5, 9, 10])
        self.row_states = self.tensor([4, 4, 4, 4, 1, 5, 5, 5, 5, 2])
        self.depths = self.int32([0, 1, 2, 3, 0, 0, 1, 2, 3, 0])
        self.logits_indices = self.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 15])
        self.prompt_lens = self.int32([0, 6, 30, 0, 10, 12])
        self.prefill_lens = self.int32([0, 9, 30, 0, 10, 12])
        self.num_computed = self.int32([0, 9, 16, 0, 20, 11])
        self.total_lens = self.int32([0, 10, 30, 0, 21, 12])
        self.seq_lens = self.int32([24, 10, 15, 23])
        self.positions = self.tensor([*range(20, 24), 9, *range(11, 15), *range(16, 23)])
        # Few distinct tokens, so that repeats and phrases occur.
        self.all_token_ids, self.inputs = self.ints(3, 6, 40), self.ints(3, 10)
        self.logits = self.normal(10, vocab_size) * 3

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device)

    def int32(self, values: Any) -> Tensor:
        return self.tensor(values).int()

    def ints(self, high: int, *shape: int) -> Tensor:
        return self.tensor(torch.randint(high, shape, dtype=torch.int32))

    def normal(self, *shape: int) -> Tensor:
        return self.tensor(torch.randn(shape))

    def seeds(self) -> Tensor:
        return self.tensor(torch.randint(-(2**63), 2**63 - 1, (6,)))


CASES: dict[str, Callable[[Step], list[Tensor]]] = {}


def case(function: Any) -> Any:
    CASES[function.__name__] = function
    return function


@case
def temperature_and_min_p(s: Step) -> list[Tensor]:
    gumbel.apply_temperature(s.logits, s.row_states, s.tensor([9, 0, 1, 9, 0.7, 2]))
    scaled = s.logits.clone()
    min_p.apply_min_p(s.logits, s.row_states, s.tensor([0, 0.5, 1, 0, 0.01, 0]))
    return [scaled, s.logits]


@case
def repetition_penalties(s: Step) -> list[Tensor]:
    s.all_token_ids[:, :5] = s.int32([31, 32, 63, s.vocab_size - 1, 31])
    masks, counts = s.ints(99, 6, -(-s.vocab_size // 32)), s.ints(9, 6, s.vocab_size)
    penalties.bincount(s.states, s.all_token_ids, s.prompt_lens, s.prefill_lens, masks, counts, 30)
    strengths = s.tensor([[1, 0.8, 1, 1, 1.3, 1], [0, 0, 0, 0, 0.4, -0.2], [0, 0, 0, 0, 1, 2]])
    penalties.apply_penalties(s.logits, s.row_states, s.inputs, s.depths, *strengths, masks, counts)
    return [masks, counts, s.logits]


@case
def biases_and_min_tokens(s: Step) -> list[Tensor]:
    tokens = s.int32(torch.stack([torch.randperm(s.vocab_size)[:8] for _ in range(6)]))
    logit_bias.apply_logit_bias(
        s.logits,
        s.row_states,
        s.positions[s.logits_indices],
        s.int32([0, 2, 0, 0, 0, 2]),
        tokens,
        s.int32([0, 0, 3, 0, 8, 1]),
        tokens,
        s.normal(6, 8),
        s.int32([0, 99, 0, 0, 23, 14]),
        s.int32([0, 3, 3, 0, 2, 3]),
        s.int32([0, 0, 0, 0, 1, 1]),
        tokens,
        check_all_masked_rows=True,
    )
    return [s.logits]


@case
def forbidden_words(s: Step) -> list[Tensor]:
    words = s.ints(3, 6, 40)
    starts = s.int32([0, 1, 3, 5, 7, 10, 13, 16, 19, 39]).repeat(6, 1)
    words[:, starts[0, 1:] - 1] = s.int32(range(10, 19))
    counts, text = s.int32([0, 9, 0, 0, 9, 6]), (s.all_token_ids, s.prompt_lens, s.total_lens)
    bad_words.apply_bad_words(
        s.logits, s.row_states, words, starts, counts, *text, s.inputs, s.depths, 9
    )
    return [s.logits]


@case
def grammar(s: Step) -> list[Tensor]:
    logits, masks = s.logits.half(), torch.randint(2**32, (8, -(-s.vocab_size // 32))).int()
    worker = structured_outputs.StructuredOutputsWorker
    known = {"max_num_logits": 16, "vocab_size": s.vocab_size, "device": s.device, "mask_stride": 4}
    worker(*map(known.get, inspect.signature(worker).parameters)).apply_grammar_bitmask(
        logits,
        SimpleNamespace(req_ids=list("abcd"), cu_num_logits=s.cu_num_logits),
        ["c", "b"],
        masks.numpy(),
    )
    return [logits]


@case
def thinking(s: Step) -> list[Tensor]:
    outputs, found = [], [s.int32([fill] * 6) for fill in (-1, -1, 0)]
    budgets, markers = s.int32([0, 0, -1, 0, 2, 1]), ([0, 1], [2, 2], [1, 2, 5])
    for _ in range(4):
        logits, text = s.logits.new_zeros(10, 8), (s.all_token_ids, s.total_lens, s.inputs)
        thinking_budget.apply_thinking_budget(
            logits, s.states, s.row_states, budgets, *text, s.depths, *found, *map(s.int32, markers)
        )
        outputs += [logits, *(tensor.clone() for tensor in found)]
        s.total_lens += 3
    return outputs


@case
def sampling(s: Step, use_fp64: bool = False) -> list[Tensor]:
    s.logits[:, ::3] = -torch.inf
    s.logits[4, 7] = s.logits[4, 1050] = 50  # A greedy tie.
    s.row_states[3] = -1
    shared = s.row_states, s.tensor([1, 0, 1, 1, 0.7, 5]), s.seeds(), s.positions[s.logits_indices]
    return [
        gumbel.gumbel_sample(s.logits, *shared, False, False, use_fp64=use_fp64),
        gumbel.gumbel_sample(s.logits.half(), *shared, True, False, use_fp64=use_fp64),
        gumbel.gumbel_sample(s.logits, *shared, True, True, bias=s.normal(10, s.vocab_size)),
    ]


@case
def log_probabilities(s: Step) -> list[Tensor]:
    s.logits[:, 5] = -torch.inf
    sampled = 6 + s.ints(99, 10).long()
    requested = SimpleNamespace(
        num_token_ids=SimpleNamespace(gpu=s.int32([0, 4, 0, 0, 1, 0])),
        token_ids=SimpleNamespace(gpu=s.ints(s.vocab_size, 6, 4)),
    )
    results = [
        logprob.compute_topk_scores(s.logits.half(), 3, sampled),
        logprob.compute_topk_scores(s.logits, 2, sampled, None, requested, s.row_states, 4),
        logprob.compute_topk_scores(s.logits, 0, sampled, None, requested, s.row_states, 4),
    ]
    following = prompt_logprob.get_prompt_logprobs_token_ids(
        16, s.query_start_loc, s.states, s.num_computed, s.ints(s.vocab_size, 6, 40)
    )
    return [following, *(tensor for result in results for tensor in result[:3])]


@case
def nan_counts(s: Step) -> list[Tensor]:
    return [get_num_nans(s.logits.masked_fill(s.logits > 7, torch.nan))]


@case
def verification(s: Step) -> list[Tensor]:
    rows = s.positions, s.logits_indices, s.row_states, s.depths
    gathered = rejection_sampler.gather_draft_sampled(
        s.ints(s.vocab_size, 16), *rows, s.prefill_lens
    )
    flat, sampled = s.positions.new_zeros(10), s.ints(s.vocab_size, 4, 4).long()
    rejection_sampler._flatten_sampled_kernel[(4,)](
        flat, sampled, 4, s.int32([3, 1, 1, 0]), s.cu_num_logits, num_warps=1
    )
    return [*gathered, flat]


@case
def rejecting(s: Step) -> list[Tensor]:
    s.logits[:, ::3] = -torch.inf
    temperatures, seeds = s.tensor([1, 1, 1, 1, 0.7, 0]), s.seeds()
    guesses = s.logits.new_zeros(6, 4, s.vocab_size)
    guesses[s.row_states, s.depths] = s.logits + s.normal(10, s.vocab_size)
    inputs = guesses[s.row_states, s.depths].argmax(dim=1).roll(1).int()
    inputs[3] = -1
    outputs = []
    for kept in (None, SimpleNamespace(values=guesses, row_mapping=None)):
        rows = s.positions[s.logits_indices], s.states, s.row_states, s.depths
        sampled, counts = rejection_sampler.rejection_sample(
            s.logits, kept, inputs, s.cu_num_logits, *rows, temperatures, seeds, 3
        )
        outputs += [counts, torch.where(s.tensor(range(4)) < counts[:, None], sampled, -1)]
    return outputs
