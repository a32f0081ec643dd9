"""The host kernels' cases, as far as the Ascend backend allows them, at a real vocabulary."""

import sys
from contextlib import ExitStack
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.sample import logit_bias, penalties, prompt_logprob

from tests.ut import host_kernel_cases
from tests.ut.host_kernel_cases.common import CPU, int32, ints

VOCAB = 151936
SEEDS = 0, 1


def long_requests():
    """Requests that span several of a kernel's blocks, and one that fills its table to the end."""
    lengths, width = int32([2500, 1024, 17]), 2500
    req_indices, starts = torch.tensor([2, 0, 1]), int32([0, 17, 2517, 3541])
    tokens, computed = ints(VOCAB, 3, width), int32([0, 0, 0])
    input_ids, next_tokens, seq_lens = ints(9, 3541), ints(9, 1, 3), ints(9, 3)
    positions = ints(9, 3541, dtype=torch.int64)
    input_batch.prepare_prefill_inputs(
        input_ids, next_tokens, req_indices, starts, tokens, lengths, computed
    )
    input_batch.prepare_pos_seq_lens(req_indices, starts, computed, positions, seq_lens)

    tables = BlockTables([128], 3, 3600, [20], CPU)
    for index in range(3):
        tables.append_block_ids(index, (ints(2**20, 20).tolist(),), overwrite=True)
    tables.apply_staged_writes()
    tables.gather_block_tables(req_indices, 3, num_computed_tokens=computed)
    tables.compute_slot_mappings(req_indices, starts, positions, 3600)

    bits, counts = ints(9, 3, VOCAB // 32), ints(9, 3, VOCAB)
    penalties.bincount(req_indices, tokens, int32([1500, 1024, 3]), lengths, bits, counts, width)
    # It loads the token after a prompt's last, for which vLLM always leaves room.
    following = prompt_logprob.get_prompt_logprobs_token_ids(
        3541, starts, req_indices, computed, F.pad(tokens, (0, 1))
    )
    tensors = input_ids, positions, seq_lens, bits, counts, following
    return [*tensors, *tables.input_block_tables, tables.slot_mappings]


def biases_with_spare_lanes():
    """At vLLM's own widths. A spare lane points at token 0, and must leave it alone."""
    logits, tokens = torch.randn(3, VOCAB), torch.zeros(3, 1024, dtype=torch.int32)
    tokens[:, :3] = int32([0, VOCAB - 1, 77])
    tokens[2, 0] = 5
    allowed, biased, stopped = int32([3, 0, 0]), int32([2, 3, 0]), int32([0, 0, 3])
    logit_bias.apply_logit_bias(
        logits,
        torch.arange(3),
        torch.arange(3),
        allowed,
        tokens,
        biased,
        tokens,
        torch.randn(3, 1024),
        int32([9, 9, 9]),
        stopped,
        int32([0, 0, 0]),
        tokens[:, :128].contiguous(),
    )
    return [logits]


# The backend keeps recurrent states, and filters by top-k and top-p, without Triton. It refuses
# --use-fp64-gumbel.
CASES = {
    name: case
    for name, case in host_kernel_cases.CASES.items()
    if case.__module__ != host_kernel_cases.recurrent.__name__
    and name not in ("top_k_and_top_p", "sampling_in_float64")
} | {case.__name__: case for case in (long_requests, biases_with_spare_lanes)}


def run(name, seed):
    home = sys.modules[CASES[name].__module__]
    with ExitStack() as patches:
        for module in (host_kernel_cases.common, home):
            patches.enter_context(mock.patch.object(module, "VOCAB", VOCAB))
        torch.manual_seed(seed)
        return CASES[name]()
