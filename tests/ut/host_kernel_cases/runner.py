"""The batch and the block tables."""

import inspect
from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.mm.rope import RopeState

from tests.ut.host_kernel_cases.common import CPU, VOCAB, case, int32, ints, step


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
def positions_on_three_axes():
    s = step()
    s.prefill_lens[5] = 11  # A request's rows are all of its prompt, or none.
    state = SimpleNamespace(num_dims=3, max_model_len=40, positions=ints(9, 3, 21).long())
    state.prefill_positions = SimpleNamespace(gpu=ints(99, 18, 40))
    state.prefill_delta = SimpleNamespace(gpu=-ints(9, 6))
    padded = torch.cat([s.positions, ints(9, 3).long()])
    RopeState.prepare_positions(state, s.states, s.query_start_loc, s.prefill_lens, padded)
    return [state.positions]


@case
def step_without_samples():
    s = step()
    input_batch.post_update_num_computed_tokens(s.states, s.num_computed, s.query_start_loc)
    return [s.num_computed]


@case
def step_results():
    s = step()
    counts = input_batch.get_num_sampled_and_rejected(
        int32([3, 1, 1, 1]), s.seq_lens, s.cu_num_logits, s.states, s.prefill_lens
    )
    if "single_token" in inspect.signature(input_batch.get_num_sampled_and_rejected).parameters:
        rest = s.seq_lens, s.cu_num_logits, s.states, s.prefill_lens
        single = input_batch.get_num_sampled_and_rejected(ints(99, 4), *rest, single_token=True)
        assert single[0].tolist() == [1, 1, 1, 0]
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
