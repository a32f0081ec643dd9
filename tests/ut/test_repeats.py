import random

import torch

from tests.e2e import oracle
from vllm_volley.spec_decode import repeats


def test_later_drafts_continue_the_longest_and_then_latest_match():
    rng = random.Random(0)
    for count in (1, 3, 7):
        texts = [rng.choices(range(3), k=rng.randint(1, 40)) for _ in range(200)]
        own = [[rng.randrange(3), *[9] * count] for _ in texts]
        drafts = torch.tensor(own)
        repeats.follow(drafts, torch.tensor([[-1] * (40 - len(it)) + it for it in texts]))
        pairs = zip(texts, own, strict=True)
        assert drafts.tolist() == [oracle.repeat(text + it[:1], count) or it for text, it in pairs]
        assert 20 < int((drafts[:, 1] == 9).sum()) < 180
