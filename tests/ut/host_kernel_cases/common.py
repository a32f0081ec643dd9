"""What the cases share."""

from types import SimpleNamespace

import torch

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


def run(name, seed):
    torch.manual_seed(seed)
    return CASES[name]()
