"""Decides how many of each source's tokens to verify, beside what the drafter has drafted."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...values import DraftWork, TargetWork
from .costs import CostModel
from .forecast import hopeful
from .values import Offer, Setup

# A token takes the place of the drafter's if its rate is above the drafter's, and at least this. A
# model reads the same text, and does better than usual where a source has something.
SURE_BESIDE_A_MODEL, SURE = 0.8, 0.5


class Step(NamedTuple):
    """The coming step, as it would be with no source."""

    # For each decoding request, how many of the drafter's drafts it has.
    lengths: Mapping[str, int]
    context: float
    # The drafts that are expected to be accepted, for each number of them.
    accepted: np.ndarray
    drafting: DraftWork


def sure_rate(setup: Setup, drafters_rate: float) -> float:
    is_model = setup.needs.kv_cache or setup.needs.target_features
    return max(SURE_BESIDE_A_MODEL, drafters_rate) if is_model else SURE


def num_sure(offer: Offer, bar: float) -> int:
    rates = enumerate(offer.rates[: offer.most])
    unsure = (depth for depth, rate in rates if rate < bar and depth >= offer.num_agreed)
    return next(unsure, min(len(offer.rates), offer.most))


def extend(
    setup: Setup, costs: CostModel, step: Step, offers: Mapping[str, Offer], taken: dict[str, int]
) -> float:
    """Lets the offers that have displaced all of a draft run on, as far as that is fastest.

    taken: how many tokens of each offer are verified. Returns the speed over plain decoding's.
    """
    lengths, n = step.lengths, len(step.lengths)
    tokens = n + sum(step.accepted[length] for length in lengths.values())
    extra: list[tuple[float, str]] = []
    for name, offer in offers.items():
        if taken[name] == (length := lengths[name]):
            chances = (offer.is_reached * np.cumprod(offer.rates[: offer.most])).tolist()
            tokens += sum(chances[:length]) - offer.is_reached * step.accepted[length]
            extra += [(chance, name) for chance in chances[length:]]
    extra.sort(reverse=True)

    # The first is plain decoding, and the second has nothing added.
    verified = np.append(0, sum(lengths.values()) + np.arange(len(extra) + 1))
    is_ragged = (n + verified <= setup.graph_tokens) & (verified > 0)
    is_ragged[1] &= len(set(lengths.values())) > 1
    drafting = step.drafting._replace(num_tokens=bool(step.drafting.num_tokens) * (n + verified))
    seconds, error = costs.seconds(
        TargetWork(n, step.context, n + verified, verified, is_ragged), drafting
    )
    # What is uncertain looks cheap, but no token is cheaper than in a long prompt.
    least = np.maximum(seconds[1], (n + verified) * costs.token_seconds)
    hoped = np.append(seconds[1], np.maximum(hopeful(seconds, error), least)[2:])
    totals = tokens + np.cumsum([0, *(chance for chance, _ in extra)])
    count = int((totals / hoped).argmax())
    for _, name in extra[:count]:
        taken[name] += 1
    return float(totals[count] / seconds[count + 1] * seconds[0] / n)


def need_after(offer: Offer, count: int, bar: float) -> float:
    """The chance that, once `count` of its tokens are verified, the source has no sure one left."""
    if len(offer.rates) < count + 2 or offer.rates[count + 1] < bar:
        return 1.0
    return 1 - offer.is_reached * float(np.prod(offer.rates[: count + 1]))
