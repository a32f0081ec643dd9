import random

import numpy as np
import torch

from tests.e2e import oracle
from vllm_volley.spec_decode.drafters import repeats
from vllm_volley.spec_decode.drafters.confidence import Confidence


def test_drafts_continue_the_longest_and_then_latest_match():
    rng = random.Random(0)
    for count in (1, 3, 7):
        texts = [rng.choices(range(3), k=rng.randint(1, 40)) for _ in range(200)]
        padded = torch.tensor([[-1] * (40 - len(it)) + it for it in texts])
        copied, lengths = repeats.continuation(padded, count)
        found = [row if n >= 3 else None for row, n in zip(copied.tolist(), lengths, strict=True)]
        assert found == [oracle.repeat(text, count, shortest=3) for text in texts]
        assert 20 < found.count(None) < 180


def test_a_guess_follows_the_latest_match_of_the_length_that_it_reports():
    rng, seen = random.Random(0), set()
    for _ in range(500):
        text = rng.choices([1, 70000], k=rng.randint(1, 60))
        following, length = repeats.latest_on_host(np.array(text, np.int32))
        seen.add(length)
        ends = [
            at
            for at in range(1, len(text))
            if text[:at][-max(length, 1) :] == text[-max(length, 1) :]
        ]
        assert following.tolist() == (text[ends[-1] :] if ends else [])
    assert seen >= {0, 1, 2, 3, 5, 8}


def test_a_drafter_that_is_sure_and_wrong_is_soon_not_believed():
    confidence, sure = Confidence(), Confidence.bin_of(1.0, False)
    assert confidence.chances[sure] > 0.9
    for turn in range(100):
        confidence.observe(sure, turn % 4 == 0)
    assert 0.25 < confidence.chances[sure] < 0.35 > confidence.usual
    assert confidence.chances[Confidence.bin_of(1.0, True)] > 0.9
    assert Confidence.bin_of(float("nan"), False) == 0
