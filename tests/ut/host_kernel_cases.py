"""Drives the host's kernels through its own launchers. Each case returns the tensors to compare.

Run as a module, this saves what the original kernels give in Triton's interpreter.
"""

import sys
from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu import input_batch, structured_outputs
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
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
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator

CPU = torch.device("cpu")
SEEDS = range(3)
VOCAB = 1100  # More than one of the sampler's blocks, and no multiple of 32.
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def ints(high, *shape, dtype=torch.int32):
    return torch.randint(high, shape, dtype=dtype)


def step():
    """Four requests in six rows: a verification, a decode, a padded prompt end and a chunk."""
    states = torch.tensor([4, 1, 5, 2])
    return SimpleNamespace(
        states=states,
        query_start_loc=int32([0, 4, 5, 9, 16]),
        cu_num_logits=int32([0, 4, 5, 9, 10]),
        row_states=states.repeat_interleave(torch.tensor([4, 1, 4, 1])),
        depths=int32([0, 1, 2, 3, 0, 0, 1, 2, 3, 0]),
        logits_indices=torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 15]),
        prompt_lens=int32([0, 6, 30, 0, 10, 12]),
        prefill_lens=int32([0, 9, 30, 0, 10, 12]),
        num_computed=int32([0, 9, 16, 0, 20, 11]),
        total_lens=int32([0, 10, 30, 0, 21, 12]),
        seq_lens=int32([24, 10, 15, 23]),
        positions=torch.tensor([*range(20, 24), 9, *range(11, 15), *range(16, 23)]),
        # Few distinct tokens, so that repeats and phrases occur.
        all_token_ids=ints(3, 6, 40),
        inputs=ints(3, 10),
        logits=torch.randn(10, VOCAB) * 3,
    )


@case
def step_inputs():
    s, outputs = step(), []
    s.all_token_ids = ints(VOCAB, 6, 40)
    input_ids, next_tokens, seq_lens = ints(VOCAB, 20), ints(VOCAB, 2, 6), ints(9, 6)
    positions = ints(9, 20, dtype=torch.int64)
    input_batch.prepare_prefill_inputs(
        input_ids,
        next_tokens,
        s.states,
        s.query_start_loc,
        s.all_token_ids,
        s.prefill_lens,
        s.num_computed,
    )
    outputs += [input_ids.clone(), next_tokens]
    input_batch.prepare_pos_seq_lens(
        s.states, s.query_start_loc, s.num_computed, positions, seq_lens
    )
    indices = input_batch.combine_sampled_and_draft_tokens(
        input_ids,
        s.states,
        ints(VOCAB, 6, 1, dtype=torch.int64),
        s.query_start_loc,
        seq_lens,
        s.prefill_lens,
        ints(VOCAB, 6, 3, dtype=torch.int64),
        s.cu_num_logits,
        10,
    )
    expanded = input_batch.expand_idx_mapping(s.states, 10, s.cu_num_logits, 4)
    return [*outputs, input_ids, positions, seq_lens, indices, *expanded]


@case
def step_results():
    s = step()
    counts = input_batch.get_num_sampled_and_rejected(
        int32([3, 1, 1, 1]), s.seq_lens, s.cu_num_logits, s.states, s.prefill_lens
    )
    last, drafts = ints(9, 6, 1, dtype=torch.int64), ints(9, 6, 3, dtype=torch.int64)
    output_counts, sampled = ints(3, 6, VOCAB), ints(3, 4, 4, dtype=torch.int64)
    history = s.all_token_ids, s.total_lens
    input_batch.post_update(
        s.states, s.num_computed, last, output_counts, sampled, *counts, s.query_start_loc, *history
    )
    s.states[1] = -1
    input_batch.post_update(
        s.states, s.num_computed, last, None, sampled, *counts, None, *history, -drafts[:4], drafts
    )
    return [*counts, s.num_computed, last, output_counts, drafts, *history]


@case
def staged_writes():
    table, vector = (
        StagedWriteTensor((3, 1500), torch.float32, CPU),
        StagedWriteTensor(3, torch.int32, CPU),
    )
    table.stage_write(2, 7, torch.randn(1200).tolist())
    table.stage_write(0, 0, [0.5])
    vector.stage_write_elem(1, 42)
    table.apply_write()
    vector.apply_write()
    return [table.gpu, vector.gpu]


@case
def block_tables():
    s = step()
    tables = BlockTables(
        [4, 8, 8],
        6,
        32,
        [12, 8, 8],
        CPU,
        slot_mapping_enabled=[True, True, False],
        sliding_window_reach=[5, 0, 0],
    )
    for first in (True, False):
        for state in s.states.tolist():
            blocks = tuple((1 + ints(99, count)).tolist() for count in (4, 2, 2))
            tables.append_block_ids(state, blocks, overwrite=first)
        tables.apply_staged_writes()
    for table in tables.input_block_tables:
        table.fill_(7)
    tables.gather_block_tables(s.states, 5, num_computed_tokens=s.num_computed)
    s.states[1] = -1
    tables.compute_slot_mappings(s.states, s.query_start_loc, s.positions, 20)
    return [*tables.input_block_tables, tables.slot_mappings]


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
    structured_outputs.StructuredOutputsWorker(16, VOCAB, CPU, 4).apply_grammar_bitmask(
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


@case
def verification():
    s = step()
    gathered = rejection_sampler.gather_draft_sampled(
        ints(VOCAB, 16), s.positions, s.logits_indices, s.row_states, s.depths, s.prefill_lens
    )
    flat, sampled = torch.zeros(10, dtype=torch.int64), ints(VOCAB, 4, 4, dtype=torch.int64)
    rejection_sampler._flatten_sampled_kernel[(4,)](
        flat, sampled, 4, int32([3, 1, 1, 0]), s.cu_num_logits, num_warps=1
    )
    return [*gathered, flat]


@case
def draft_model_inputs():
    s = step()
    buffers = SimpleNamespace(query_start_loc=ints(9, 7), seq_lens=ints(9, 6))
    outputs = [ints(9, 24), ints(9, 24, dtype=torch.int64), ints(9, 6, dtype=torch.int64)]
    batch = SimpleNamespace(
        num_reqs=4,
        num_tokens=16,
        query_start_loc=s.query_start_loc,
        query_start_loc_np=s.query_start_loc.numpy(),
        input_ids=ints(VOCAB, 16),
        positions=s.positions,
        idx_mapping=s.states,
        seq_lens=s.seq_lens,
    )
    last_sampled = ints(VOCAB, 6, 1, dtype=torch.int64)
    speculator.prepare_prefill_inputs(
        buffers, batch, last_sampled, int32([1, 0, 3, 0]), *outputs, 6, 24
    )
    return [*outputs, buffers.query_start_loc, buffers.seq_lens]


def run(name, seed):
    torch.manual_seed(seed)
    return CASES[name]()


def _save_originals(path):
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.v1.worker.gpu.metrics import logits

    assert isinstance(gumbel._gumbel_sample_kernel, InterpretedFunction)
    logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # The interpreter has no libdevice.
    torch.save({(name, seed): run(name, seed) for name in CASES for seed in SEEDS}, path)


if __name__ == "__main__":
    _save_originals(sys.argv[1])
