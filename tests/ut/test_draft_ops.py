"""The two speculation ops, against loops over requests."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import cases
from vllm_volley import ops
from vllm_volley.ops.cpu import kernels

MASK = 999


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def starts_of(lists):
    return [0, *itertools.accumulate(map(len, lists))]


@pytest.mark.parametrize("seed", range(30))
def test_layout_is_kept_tokens_then_the_next_token_then_masks(seed):
    rng = random.Random(seed)
    num_reqs, num_drafts, block_size = rng.randint(1, 5), rng.randint(0, 4), rng.choice([4, 16, 48])
    table = [rng.sample(range(500), 20) for _ in range(num_reqs)]
    sources = [rng.choices(range(100), k=rng.randint(1, 9)) for _ in table]
    shift = seed % 2
    kept = [rng.randint(shift, len(source)) for source in sources]
    firsts = [rng.randrange(60) for _ in table]
    nexts = [100 + request for request in range(num_reqs)]
    rows = [
        [*source[shift:count], token, *[MASK] * 20][: len(source) + rng.randint(0, num_drafts)]
        for source, count, token in zip(sources, kept, nexts, strict=True)
    ]
    starts = starts_of(rows)
    input_ids, seq_lens = int32([0] * starts[-1]), int32([0] * num_reqs)
    positions, source_rows, slots = torch.zeros(3, starts[-1], dtype=torch.int64)
    sample_indices = torch.zeros(num_reqs, num_drafts, dtype=torch.int64)

    ops.lay_out_draft(
        input_ids,
        positions,
        source_rows,
        slots,
        seq_lens,
        sample_indices,
        int32(starts),
        torch.tensor(firsts),
        int32(list(itertools.chain(*sources))),
        int32(starts_of(sources)[:-1]),
        int32(kept),
        torch.tensor(nexts),
        MASK,
        shift,
        int32(table),
        block_size,
    )

    for i, (begin, end) in enumerate(itertools.pairwise(starts)):
        places = range(firsts[i], firsts[i] + end - begin)
        assert input_ids[begin:end].tolist() == rows[i]
        assert positions[begin:end].tolist() == list(places)
        assert slots[begin:end].tolist() == [
            table[i][place // block_size] * block_size + place % block_size for place in places
        ]
        assert source_rows[begin:end].tolist() == [
            starts_of(sources)[i] + row if row < kept[i] else -1 for row in range(end - begin)
        ]
        assert seq_lens[i] == places.stop
        assert sample_indices[i].tolist() == [
            min(begin + kept[i] - shift + depth, end - 1) for depth in range(num_drafts)
        ]


@pytest.mark.parametrize("seed", range(30))
def test_samples_are_kept_through_the_first_wrong_draft(seed):
    rng = random.Random(seed)
    samples = [rng.choices([0, 1], [5, 1], k=rng.randint(1, 5)) for _ in range(8)]
    inputs = [rng.choices([0, 1, -1], [9, 1, 1], k=len(row)) for row in samples]
    sampled, num_sampled = torch.zeros(8, 5, dtype=torch.int64), int32([0] * 8)

    flat = torch.tensor(list(itertools.chain(*samples)))
    # Odd seeds leave the choice to the logits.
    logits, given = (F.one_hot(flat), None) if seed % 2 else (F.one_hot(1 - flat), flat)
    rows = int32(list(itertools.chain(*inputs))), int32(starts_of(samples))
    ops.verify(sampled, num_sampled, logits.float(), *rows, given, None, 0, 0)

    for i, (chosen, (_, *drafts)) in enumerate(zip(samples, inputs, strict=True)):
        count = 1
        while count <= len(drafts) and drafts[count - 1] == chosen[count - 1]:
            count += 1
        assert num_sampled[i] == count
        assert sampled[i].tolist() == chosen[:count] + [-1] * (5 - count)


@pytest.mark.parametrize(
    ("probabilities", "draft", "expected"),
    [
        ([0.9, 0.1], 1, 1),  # Above the threshold of 0.09.
        ([0.92, 0.08], 1, 7),
        ([0.05] * 20, 3, 3),  # The threshold falls to 0.3 / 20.
        ([0.01, 0.09, *[0.05] * 18], 0, 7),
        ([1.0, 0.0], 1, 7),
        ([0.5, 0.5], -1, 7),
        ([0.5, 0.5], 2, 7),
        ([0.5, torch.nan], 0, 7),
        ([0.0, 0.0], 0, 7),
    ],
)
def test_a_typical_draft_replaces_the_sample(probabilities, draft, expected):
    logits = torch.tensor([probabilities] * 4).log() + 3
    sampled, num_sampled = torch.zeros(2, 2, dtype=torch.int64), int32([0, 0])
    rows = int32([0, draft] * 2), int32([0, 2, 4]), torch.tensor([7] * 4)
    ops.verify(sampled, num_sampled, logits, *rows, torch.tensor([True, False]), 0.09, 0.3)
    assert sampled.tolist() == [[7, -1] if expected == 7 else [draft, 7], [7, -1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["greedy", "sampled typical"])
def test_the_cpu_implementation_of_verify_agrees_on_ties_and_nans(dtype, rule):
    torch.manual_seed(0)
    random.seed(0)
    where = {"implementations": kernels, "device": "cpu", "run": lambda launch, _: launch()}
    cases.verification(300, dtype, [4, 1, 6, 3] * 4, rule, True, **where)
