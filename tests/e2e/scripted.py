"""Engines whose K follows a script instead of the clock."""

import itertools

from vllm_volley.spec_decode.policy import Choice, Policy


def use(monkeypatch, folder):
    """Returns a function that sets the lengths that engines forked later take in turn."""
    file, turns = folder / "lengths", itertools.count()

    def choose(*_):
        lengths = file.read_text().split()
        k = int(lengths[next(turns) % len(lengths)])
        return Choice(k, not k, k, 1.0)

    monkeypatch.setattr(Policy, "choose", choose)
    return lambda *lengths: file.write_text(" ".join(map(str, lengths)))
