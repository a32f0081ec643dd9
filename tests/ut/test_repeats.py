import random

import torch

from tests.e2e import oracle
from vllm_volley.spec_decode.drafters import repeats
from vllm_volley.spec_decode.drafters.stopping import EarlyStop


def test_drafts_continue_the_longest_and_then_latest_match():
    rng = random.Random(0)
    for count in (1, 3, 7):
        texts = [rng.choices(range(3), k=rng.randint(1, 40)) for _ in range(200)]
        padded = torch.tensor([[-1] * (40 - len(it)) + it for it in texts])
        copied, lengths = repeats.continuation(padded, count)
        found = [row if n >= 3 else None for row, n in zip(copied.tolist(), lengths, strict=True)]
        assert found == [oracle.repeat(text, count, shortest=3) for text in texts]
        assert 20 < found.count(None) < 180


def test_a_repeat_completes_a_sequential_draft():
    rng, num_copied = random.Random(0), 0
    for _ in range(300):
        text, own = (rng.choices(range(2), k=rng.randint(1, most)) for most in (40, 6))
        rest = EarlyStop(torch.tensor([text])).rest_of_draft(torch.tensor([own]), None, 3)
        assert (None if rest is None else rest[0].tolist()) == oracle.repeat(text + own, 3, 5)
        num_copied += rest is not None
    assert 50 < num_copied < 250


def test_doubt_adds_up_until_the_draft_stops_with_no_slot_left_blank():
    stop, drafts, logits = EarlyStop(None), torch.tensor([[3, 4, 5]]), torch.tensor([[5.0, 3, 2]])
    first, second, third = (
        stop.rest_of_draft(drafts[:, :done], logits.log(), 5 - done) for done in (1, 2, 3)
    )
    assert (first, second, third.tolist()) == (None, None, [[5, 5]])
