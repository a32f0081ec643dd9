import random

import numpy as np
import torch

from tests.e2e import oracle
from vllm_volley.spec_decode.worker import matching


def test_drafts_continue_the_longest_and_then_latest_match():
    rng = random.Random(0)
    for count in (1, 3, 7):
        texts = [rng.choices(range(3), k=rng.randint(1, 40)) for _ in range(200)]
        padded = torch.tensor([[-1] * (40 - len(it)) + it for it in texts])
        copied, lengths = matching.continuation(padded, count)
        found = [row if n >= 3 else None for row, n in zip(copied.tolist(), lengths, strict=True)]
        assert found == [oracle.repeat(text, count, shortest=3) for text in texts]
        assert 20 < found.count(None) < 180


def test_tokens_match_by_their_ids_and_not_by_their_bytes():
    """The bytes of a 1 also occur across the edge from 256 to 0."""
    match = matching.continuation(torch.tensor([[1, 8, 9, 256, 0, 1]], dtype=torch.int32), 3)
    assert (match.tokens.tolist(), match.length.tolist()) == ([[8, 9, 256]], [[1]])


def test_the_host_finds_the_same_match_as_the_device():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text = rng.integers(rng.integers(1, 9), size=rng.integers(1, 40))
        (tokens,), ((length,),) = (
            it.tolist() for it in matching.continuation(torch.tensor(text[None]), 6)
        )
        assert matching.continuation_on_host(text, 6) == (tokens if length else [], length)
