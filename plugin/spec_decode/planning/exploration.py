"""Now and then drafts in a way that does not look best, so that a wrong estimate gets corrected.

Exploration has a budget. It earns credit with each step, and is charged what it should lose. Both
are counted in steps, so that a debt means the same under any load.
"""

import itertools
from collections import Counter, defaultdict

import numpy as np

from .forecast import PLAIN, Forecast, Option

# The share of time that exploring may lose. More notices a change sooner.
SHARE = 0.01
# At first the share is 1 / (FIRST_STEPS + the steps so far), since little is known yet.
FIRST_STEPS = 4
# The bounds on a charge. The lower one covers what a change of K costs beyond its forecast. The
# upper one gives a turn to an option that is wrongly thought slow.
LEAST_CHARGE, MOST_CHARGE = 0.1, 2.0
# The first step without drafting still scores drafts. Only the second is plain decoding.
PLAIN_STEPS = 2
# A wrong decision to stop drafting is dear to undo, since the drafter falls behind. So an option
# still runs while it looks slower by less than DOUBT / sqrt(the steps it has had under this load).
DOUBT = 0.2
# The speed, over plain decoding's, below which timing that again costs next to nothing.
NEAR_TIE = 1.04
# Trimmed drafts vary in length by themselves, so above this speed there is nothing to explore.
CLEAR_GAIN = 1.4
# How many steps' time may go on catching up: to settle a doubt, and otherwise beyond the credit.
PAUSE_IN_DOUBT, LONGEST_PAUSE = 1.5, 0.5
# Catching up is the dear part of a probe, so one goes on until it has drafted so many times.
LEAST_SAMPLES = 3
# On a CPU, rows that were wrongly thought free are dear. So many steps of a load take the least K.
CAUTIOUS_STEPS = 2

# The ways of exploring while the engine drafts, which take turns.
NO_DRAFTS, LONGER, SHORTER, OTHER_SHAPE = MOVES = range(4)


class Explorer:
    def __init__(self, num_widths: int) -> None:
        self.credit, self.num_steps, self.plain_steps_left = 0.0, 0, 0
        self.samples_owed = 0
        self.moves = itertools.cycle(MOVES)
        # By load, where batches within a factor of two count as one: the steps that each width has
        # had, with the same K for all and without.
        self.steps_run: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, num_widths)))
        # And how often plain decoding has been timed out of turn.
        self.times_plain: Counter[int] = Counter()

    def earn(self) -> None:
        self.num_steps += 1
        self.credit += max(SHARE, 1 / (FIRST_STEPS + self.num_steps))

    def is_cautious(self, forecast: Forecast) -> bool:
        is_untried = self.steps_run[forecast.num_reqs.bit_length()].sum() < CAUTIOUS_STEPS
        return is_untried and not forecast.setup.queues_work

    def while_drafting(self, forecast: Forecast, best: Option) -> Option:
        """Returns the option to run in place of `best`, which is mostly `best` itself."""
        option = best
        self._time_a_new_load(forecast)
        self._time_a_near_tie(forecast, best)
        is_settled = forecast.speeds[best] > CLEAR_GAIN * forecast.speeds[PLAIN]
        if (
            not self.plain_steps_left
            and self.credit > 0
            and not (forecast.setup.trims and is_settled)
        ):
            option = _neighbour(forecast, best, next(self.moves))
            if option == PLAIN:
                self.plain_steps_left = PLAIN_STEPS
            else:
                self.charge(forecast.steps_lost(option, best))
        if self.plain_steps_left:
            self.plain_steps_left -= 1
            self.charge(forecast.steps_lost(PLAIN, best))
            return PLAIN
        if self.is_cautious(forecast):
            option = option[0], 1
        self._count(forecast, option)
        return option

    def while_plain(self, forecast: Forecast, missing: np.ndarray) -> np.ndarray:
        """Returns K for each request. missing: the tokens that each must first catch up on."""
        load, lengths = forecast.num_reqs.bit_length(), np.zeros(len(missing), int)
        self._time_a_new_load(forecast)
        if self.plain_steps_left:
            self.plain_steps_left -= 1
            return lengths
        even, ragged = self.steps_run[load]
        hope = 1 + DOUBT / np.sqrt(1 + np.where(forecast.is_ragged, ragged, even))
        option = forecast.fastest(forecast.drafts * hope)
        is_in_doubt = (
            option != PLAIN and forecast.speeds[option] * hope[option] > forecast.speeds[PLAIN]
        )
        owed, self.samples_owed = self.samples_owed, 0
        may_probe = self.credit > 0 or owed
        if not (is_in_doubt or may_probe):
            return lengths

        each, _ = forecast.prefill_seconds(max(missing.sum(), 1))
        pauses = missing * each / forecast.seconds[PLAIN]
        if is_in_doubt and pauses.sum() <= PAUSE_IN_DOUBT:
            self._count(forecast, option)
            return forecast.lengths(option)[: len(missing)]
        # Otherwise it samples acceptance on the requests that are quickest to catch up.
        order = pauses.argsort(kind="stable")
        # A probe whose request ended before it had caught up was paid for, and learned nothing.
        beyond_credit = PAUSE_IN_DOUBT if owed and missing.all() else LONGEST_PAUSE
        chosen = order[pauses[order].cumsum() <= max(self.credit, 0) + beyond_credit]
        self.samples_owed = owed  # They keep, while a long catch-up goes on over several steps.
        if may_probe and len(chosen):
            wanted = owed or LEAST_SAMPLES * bool(missing[chosen].any())
            self.samples_owed = max(wanted - len(chosen), 0)
            lengths[chosen] = forecast.widths[option[1]]
            self.charge(forecast.steps_lost_on(lengths, bool(missing.any())), pauses[chosen].sum())
        return lengths

    def _time_a_new_load(self, forecast: Forecast) -> None:
        """Plain decoding comes first, since one K cannot tell a request's cost from a row's."""
        if not self.times_plain[load := forecast.num_reqs.bit_length()]:
            self.times_plain[load], self.plain_steps_left = 1, PLAIN_STEPS

    def _time_a_near_tie(self, forecast: Forecast, best: Option) -> None:
        """One slow plain step can flatter drafting. So it is timed again, ever less often."""
        load = forecast.num_reqs.bit_length()
        is_due = self.steps_run[load].sum() >= 4 << self.times_plain[load]
        if is_due and forecast.speeds[best] < NEAR_TIE * forecast.speeds[PLAIN]:
            self.times_plain[load] += 1
            self.plain_steps_left = PLAIN_STEPS

    def _count(self, forecast: Forecast, option: Option) -> None:
        steps = self.steps_run[forecast.num_reqs.bit_length()]
        steps[int(forecast.is_ragged[option]), option[1]] += 1

    def charge(self, steps_lost: float, pause: float = 0.0) -> None:
        charge = min(max(steps_lost, LEAST_CHARGE), MOST_CHARGE) + pause
        # Credit that was saved for a long catch-up must not pay for a run of other moves.
        self.credit = min(self.credit - charge, 0)


def _neighbour(forecast: Forecast, best: Option, move: int) -> Option:
    cutoff, width = best
    if move == LONGER:  # With no cutoff, or the added drafts would not be scored.
        return 0, min(width + 1, len(forecast.widths) - 1)
    if move == SHORTER:
        return cutoff, max(width - 1, 1)
    if move == OTHER_SHAPE:  # The same K for all where it differs now, or the reverse.
        others = forecast.drafts & (forecast.is_ragged != forecast.is_ragged[best])
        return forecast.fastest(others) if others.any() else best
    return PLAIN
