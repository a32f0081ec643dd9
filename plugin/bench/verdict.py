"""What the measurements at one concurrency support."""

import math
import statistics
from typing import NamedTuple

# A smaller gain does not repay a drafter's memory and start-up time.
WORTHWHILE = 1.05
# Fewer rounds are quicker, but leave the interval too wide to tell much. It is even, so that each
# side goes first equally often.
MIN_ROUNDS = 4
# With drafts in less than this share of steps, the planner was only trying the drafter out.
MOSTLY_PLAIN = 0.25


class Work(NamedTuple):
    """What one side did with one batch."""

    tokens: int
    seconds: float
    steps: int


class Round(NamedTuple):
    off: Work
    on: Work


def gain(rounds: list[Round], per: str = "seconds") -> float:
    """Tokens a second, or a step, with speculation on over off."""
    off, on = (
        sum(work.tokens for work in side) / sum(getattr(work, per) for work in side)
        for side in zip(*rounds, strict=True)
    )
    return on / off


def interval(rounds: list[Round]) -> tuple[float, float]:
    """The gain's 95% confidence interval, from how far it moves when each round is left out.

    This is the jackknife, on the logarithm because the gain is a ratio.
    """
    freedom = len(rounds) - 1
    partial = [math.log(gain(rounds[:i] + rounds[i + 1 :])) for i in range(len(rounds))]
    error = math.sqrt(freedom * statistics.pvariance(partial))
    student_t = 1.96 + 2.37 / freedom + 3.9 / freedom**2  # Within 1% of the table, from 3 on.
    margin = math.exp(student_t * error)
    return gain(rounds) / margin, gain(rounds) * margin


def judge(rounds: list[Round], share_drafted: float) -> str:
    """One of the keys of `report.VERDICTS`. share_drafted: of the requests' decoding steps."""
    low, high = interval(rounds)
    if share_drafted and high < WORTHWHILE:
        return "no_gain"
    if not share_drafted or (share_drafted < MOSTLY_PLAIN and gain(rounds, "steps") < WORTHWHILE):
        return "no_drafts"
    if low <= 1 or gain(rounds) < WORTHWHILE:
        return "unclear"
    # Speculation saves steps and makes none cheaper, so any gain beyond that has another cause.
    return "faster" if gain(rounds, per="steps") >= max(low, WORTHWHILE) else "unexplained"
