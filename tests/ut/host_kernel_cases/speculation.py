"""vLLM's own drafters."""

from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp import speculator as mtp
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as eagle

from tests.ut.host_kernel_cases.common import CPU, VOCAB, case, int32, ints, step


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


@case
def eagle_inputs():
    s, outputs = step(), []
    batch, buffers = _batch_and_buffers(s)
    last_rows, sample_positions, drafts = (
        ints(9, *shape, dtype=torch.int64) for shape in ([6], [6], [6, 3])
    )
    current, rejected, hidden = torch.tensor(5), int32([1, 0, 3, 0]), torch.randn(6, 1030)

    def record():
        state = *vars(buffers).values(), last_rows, sample_positions, drafts, current, hidden
        outputs.extend(tensor.clone() for tensor in state)

    newest = ints(VOCAB, 6, 1, dtype=torch.int64), ints(VOCAB, 1, 6)
    eagle.prepare_prefill_inputs(
        last_rows, current, buffers, batch, int32([3, 1, 1, 0]), rejected, *newest, 6
    )
    record()
    buffers.positions[:4] = torch.tensor([22, 9, 11, 23])
    proposer = SimpleNamespace(
        draft_tokens=drafts,
        input_buffers=buffers,
        sample_src_positions=sample_positions,
        max_model_len=24,
        max_num_reqs=6,
        advance_draft_positions=True,
    )
    eagle.TargetDependentARSpeculator._prepare_decode_inputs(
        proposer, batch, rejected, 4, False, None
    )
    record()
    for _ in range(2):
        new = ints(VOCAB, 4, dtype=torch.int64), current.add_(1), torch.randn(4, 1030)
        eagle.update_draft_inputs(*new, drafts, hidden, buffers, sample_positions, 4, int32(24), 3)
        record()
    return outputs


@case
def ngram_drafts():
    s, outputs = step(), []
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=ints(3, 6, 100)),
        total_len=SimpleNamespace(gpu=int32([0, 2, 70, 0, 100, 12])),
    )
    for shortest, longest in ((1, 5), (3, 3)):
        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                num_speculative_tokens=5, prompt_lookup_min=shortest, prompt_lookup_max=longest
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=6),
            model_config=SimpleNamespace(max_model_len=100),
        )
        batch, last = SimpleNamespace(num_reqs=4, idx_mapping=s.states), torch.arange(10, 16)
        outputs.append(
            NgramGPUSpeculator(config, CPU, states).propose(
                batch, None, None, None, None, int32([3, 1, 1, 0]), None, last, None, None, None
            )
        )
    return outputs


def _batch_and_buffers(s):
    batch = SimpleNamespace(
        num_reqs=4,
        num_tokens=16,
        input_ids=ints(VOCAB, 16),
        positions=s.positions,
        idx_mapping=s.states,
        query_start_loc=s.query_start_loc,
        query_start_loc_np=s.query_start_loc.numpy(),
        num_scheduled_tokens=s.query_start_loc.diff().numpy(),
        seq_lens=s.seq_lens,
    )
    return batch, SimpleNamespace(
        input_ids=ints(9, 20),
        positions=ints(9, 20, dtype=torch.int64),
        is_padding=ints(2, 20).bool(),
        query_start_loc=ints(9, 7),
        seq_lens=ints(9, 6),
    )


@case
def dflash_inputs():
    outputs, counts = [], (int32([3, 1, 1, 0]), int32([1, 0, 3, 0]))
    # One of the first request's blocks has left a window.
    table = ints(50, 6, 7) + 1
    table[0, 5] = 0
    for width, from_anchor in ((4, False), (3, True)):
        batch, buffers = _batch_and_buffers(step())
        written = [ints(9, size, dtype=torch.int64) for size in (20, 20, 20, 18, 18, 18)]
        written += [torch.rand(6), ints(9, 6, dtype=torch.int64)]
        newest = ints(VOCAB, 6, 1, dtype=torch.int64), ints(VOCAB, 1, 6)
        settings = torch.rand(6), ints(99, 6, dtype=torch.int64)
        sizes = 4, 8, 0, 1, 1, 7, width, 3, 6, 20, 27, from_anchor
        dflash.prepare_dflash_inputs(
            buffers, *written, batch, *counts, *newest, *settings, table, *sizes
        )
        outputs += [*written, *vars(buffers).values()]
    return outputs


@case
def mtp_module_inputs():
    s, outputs = step(), []
    batch, buffers = _batch_and_buffers(s)
    sampled, rejected = int32([2, 1, 1, 0]), int32([2, 0, 3, 0])
    cached_ids, cached_hidden = ints(VOCAB, 6, 2, dtype=torch.int64), torch.randn(6, 2, 70)
    num_cached, hidden, slots = (
        int32([0, 1, 0, 0, 2, 1]),
        torch.randn(20, 70),
        ints(99, 2, 16).long(),
    )
    known, last_rows = ints(9, 6, 2, dtype=torch.int64), ints(9, 6, dtype=torch.int64)

    def record():
        state = cached_ids, cached_hidden, num_cached, hidden, slots, known, last_rows
        outputs.extend(tensor.clone() for tensor in (*state, *vars(buffers).values()))

    buffers.query_start_loc[:5] = s.query_start_loc
    newest = ints(VOCAB, 6, 1, dtype=torch.int64), ints(VOCAB, 3, 6)
    mtp.prepare_input_buffers(
        4,
        batch,
        cached_ids,
        num_cached,
        sampled,
        rejected,
        *newest,
        known,
        buffers,
        last_rows,
        6,
        3,
    )
    states = hidden, torch.randn(16, 70), cached_hidden, num_cached, None, None
    mtp.prepare_input_hidden_states_and_embeddings(4, 7, *states, batch, buffers, rejected, 3)
    mtp.pad_trailing_draft_slots(slots, buffers.query_start_loc, last_rows[:4], 4)
    record()
    cache = cached_ids, None, cached_hidden, num_cached
    mtp.cache_inputs(buffers, None, hidden, *cache, last_rows[:4], s.states, 4, 3, False)
    drafts = ints(VOCAB, 4, dtype=torch.int64)
    mtp.update_draft_inputs(drafts, None, buffers, None, last_rows[:4], s.states, 4)
    record()
    return outputs
