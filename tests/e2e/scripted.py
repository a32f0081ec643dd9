"""Engines whose K follows a script instead of the clock. The rest of the planner is real."""

import itertools
import random

import numpy as np

from vllm_volley.spec_decode.planning.choice import Choice, Chooser
from vllm_volley.spec_decode.planning.values import Prices

# In a script: each request draws a K of its own, and often 0; or the real choice is made.
MIXED, CLOCK = -1, -2
# Or the drafter is given prices: of nothing, too high for any draft, or drawn as is all else.
FREE, DEAR, PRICED = -3, -4, -5
# It drafts at every length, skips for long enough to cross a block's edge, and catches up.
VARIED = (9, 9, 0, 0, 0, 1, MIXED, MIXED, MIXED, 9, 2, 0, 3, MIXED, 9, 9, 9)
VARIED += (0, 0, PRICED, PRICED, FREE, FREE, PRICED)


def use(monkeypatch, folder):
    """Returns a function that sets the lengths that engines forked later take in turn.

    A length above an engine's ceiling stands for the ceiling.
    """
    file, turns, rng = folder / "lengths", itertools.count(), random.Random(0)
    by_the_clock = Chooser.choose

    def choose(chooser, batch, requests, missing):
        lengths, ceiling = file.read_text().split(), chooser.setup.widths[-1]
        k = min(int(lengths[next(turns) % len(lengths)]), ceiling)
        if k == CLOCK:
            return by_the_clock(chooser, batch, requests, missing)
        chooser.best_k = ceiling if k < 0 else k
        choice = Choice(np.full(len(requests), chooser.best_k))
        if k in (MIXED, PRICED):
            choice = Choice(np.array([max(rng.randint(-1, ceiling), 0) for _ in requests]))
        if k == PRICED:
            choice = choice._replace(allowance=rng.randint(1, 40))
        if k in (FREE, DEAR, PRICED) and chooser.setup.trims:
            price = {FREE: 0, DEAR: 1}.get(k, rng.random() ** 4)
            rows = [price] * (len(batch.requests) * ceiling + 1)
            choice = choice._replace(prices=Prices(rows, 0))
        return choice

    monkeypatch.setattr(Chooser, "choose", choose)
    return lambda *lengths: file.write_text(" ".join(map(str, lengths)))
