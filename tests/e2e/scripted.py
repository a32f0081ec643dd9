"""Engines whose K follows a script instead of the clock. The rest of the planner is real."""

import itertools
import random

import numpy as np

from vllm_volley.spec_decode.scheduling.planning import offers
from vllm_volley.spec_decode.scheduling.planning.choice import Choice, Chooser
from vllm_volley.spec_decode.values import MarginalCosts

# In a script: each request draws a K of its own, and often 0; or the real choice is made.
MIXED, CLOCK = -1, -2
# Or the drafter is given costs: none, too high for any draft, even odds, or drawn as is all else.
FREE, COSTLY, EVEN, COSTED = -3, -4, -5, -6
# It drafts at every length, skips for long enough to cross a block's edge, and catches up.
VARIED = (9, 9, 0, 0, 0, 1, MIXED, MIXED, MIXED, 9, 2, 0, 3, MIXED, 9, 9, 9)
VARIED += (0, 0, COSTED, COSTED, FREE, FREE, COSTED)


def use(monkeypatch, folder):
    """Returns a function that sets the lengths that engines forked later take in turn.

    A length above an engine's ceiling stands for the ceiling.
    """
    file, turns, rng = folder / "lengths", itertools.count(), random.Random(0)
    by_the_clock, extend_by_the_clock = Chooser.choose, offers.extend

    def choose(chooser, batch, requests, missing):
        lengths, ceiling = file.read_text().split(), chooser.setup.k_values[-1]
        k = min(int(lengths[next(turns) % len(lengths)]), ceiling)
        if k == CLOCK:
            return by_the_clock(chooser, batch, requests, missing)
        chooser.best_k = ceiling if k < 0 else k
        choice = Choice(np.full(len(requests), chooser.best_k))
        if k in (MIXED, COSTED):
            choice = Choice(np.array([max(rng.randint(-1, ceiling), 0) for _ in requests]))
        if k == COSTED:
            choice = choice._replace(allowance=rng.randint(1, 40))
        if k in (FREE, COSTLY, EVEN, COSTED) and chooser.setup.trims:
            cost = {FREE: 0, COSTLY: 2, EVEN: 0.5}.get(k, rng.random() ** 4)
            each = [cost] * (len(batch.requests) * ceiling + 1)
            choice = choice._replace(costs=MarginalCosts(each, 0))
        return choice

    def extend(setup, costs, step, given, taken):
        """A source's draft runs on while it has a fair chance."""
        if file.read_text() == str(CLOCK):
            return extend_by_the_clock(setup, costs, step, given, taken)
        for name, offer in given.items():
            if taken[name] == step.lengths[name]:
                taken[name] = max(
                    taken[name], int((np.cumprod(offer.rates[: offer.most]) > 0.3).sum())
                )
        return 1.0

    monkeypatch.setattr(Chooser, "choose", choose)
    monkeypatch.setattr(offers, "extend", extend)
    return lambda *lengths: file.write_text(" ".join(map(str, lengths)))
