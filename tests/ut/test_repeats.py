import random
from types import SimpleNamespace

import pytest
import torch

from tests.e2e import oracle
from vllm_volley.spec_decode.values import DraftPlan
from vllm_volley.spec_decode.worker.sources import matching, repeats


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


@pytest.mark.parametrize("at_once", [1, repeats.TOKENS_AT_ONCE])
def test_a_repeat_is_found_anywhere_in_a_long_text_if_it_is_long_enough(at_once, monkeypatch):
    monkeypatch.setattr(repeats, "TOKENS_AT_ONCE", at_once)
    size = 3 * matching.WINDOW
    texts = torch.arange(size).repeat(3, 1)
    texts[0, -2:], texts[2, 99] = torch.tensor([5, 6]), 5
    lengths = torch.tensor([size, 0, 100])
    requests = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=texts), total_len=SimpleNamespace(gpu=lengths)
    )
    indices = torch.tensor([2, 0])
    batch = SimpleNamespace(
        num_reqs=2, idx_mapping=indices, seq_lens_cpu_upper_bound=lengths[indices] - 1
    )
    match = repeats.Repeats(requests, 2, 4).expect(SimpleNamespace(batch=batch), DraftPlan(2))
    assert match.tokens.tolist() == [[-1, -1], [7, 8]]
