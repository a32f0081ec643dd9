import random

import torch

from tests.e2e import oracle
from vllm_volley.spec_decode.stopping import EarlyStop


def test_a_repeat_completes_the_draft_with_what_followed_last():
    rng, num_copied = random.Random(0), 0
    for _ in range(300):
        text, done = rng.choices(range(1, 3), k=rng.randint(1, 40)), rng.randint(1, 6)
        own = rng.choices(range(1, 3), k=done) + [9] * (7 - done)
        drafts, copied = torch.tensor([own]), oracle.long_repeat(text + own[:done], 7 - done)
        stop = EarlyStop(torch.tensor(text, dtype=torch.int32))
        assert stop.completes(drafts, done) == bool(copied)
        assert drafts[0].tolist() == (own[:done] + copied if copied else own)
        num_copied += bool(copied)
    assert 50 < num_copied < 250


def test_doubt_adds_up_until_the_draft_stops_with_no_slot_left_blank():
    stop, drafts = EarlyStop(None), torch.tensor([[3, 4, 5, -1, -1]])
    stopped = []
    for done in (1, 2, 3):
        stop.weigh(torch.tensor([[0.5, 0.3, 0.2]]).log())
        stopped.append(stop.completes(drafts, done))
    assert stopped == [False, False, True]
    assert drafts.tolist() == [[3, 4, 5, 5, 5]]
