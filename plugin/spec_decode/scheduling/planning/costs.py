"""Learns how long a step takes, from the steps that the engine runs anyway.

Time is a sum of terms whose coefficients cannot be negative, so the target's time is convex in its
tokens, as a roofline is. They are fitted by Bayesian least squares on relative error. That also
says how uncertain each forecast is, which is what guides exploration.
"""

from typing import Any

import numpy as np

from ...values import DraftWork, TargetWork

# The numbers of tokens at which a further one may start to cost more. More follow a curve better,
# and take longer to learn.
KNEES = 2.0 ** np.arange(11)
# The prior: each term may cost about as much as a whole step once it has so many tokens, and
# attention about as much as all else at this length. Measurements soon outweigh both.
TYPICAL_TOKENS, TYPICAL_CONTEXT = 32, 4096
# And the drafter is about so many times as fast as the target. While both read every prompt, their
# times cannot be told apart.
DRAFTER_SPEED = 12
# The fit averages about this many steps. More is steadier, and slower to follow a change.
MEMORY = 1000
# A step that takes this multiple of its forecast may have stalled, or compiled a kernel.
SURPRISE = 2
# The relative noise in a step's time, until it has been measured.
FIRST_NOISE = 0.1


def _terms(target: TargetWork, draft: DraftWork) -> np.ndarray:
    """[..., terms], each scaled so that the prior has the same spread for all."""
    context = target.context / TYPICAL_CONTEXT * ATT
    drafter_tokens = (draft.num_tokens + draft.cost.num_drafts) / TYPICAL_TOKENS
    columns = (
        drafter_tokens / DRAFTER_SPEED,
        draft.cost.num_drafts / TYPICAL_TOKENS / DRAFTER_SPEED,  # Their logits.
        draft.cost.num_drafts * context / TYPICAL_TOKENS / DRAFTER_SPEED,
        draft.cost.num_passes / DRAFTER_SPEED * PASS,
        draft.catches_up / DRAFTER_SPEED * PASS,
        CONST,
        target.is_ragged,
        (target.num_reqs + target.num_verified) / TYPICAL_TOKENS * LOGITS,  # Their logits.
        target.num_reqs * context / TYPICAL_TOKENS,
        target.num_tokens * context / TYPICAL_TOKENS,
    )
    terms = np.empty((*np.broadcast(*columns).shape, len(columns) + len(KNEES)))
    for index, column in enumerate(columns):
        terms[..., index] = column
    terms[..., len(columns) :] = np.maximum(np.divide.outer(target.num_tokens, KNEES) - 1, 0) * KW
    return terms


PASS, LOGITS, KW, UNIT, REFIT_AT, MEAN, CONST, ATT = 3, 0.2, 0.3, 1, 0.05, 0.3, 2, 1
# What one more token of a long prompt adds to the terms, for the target and for the drafter.
_PROMPTS = TargetWork(1, 0, KNEES[-1] + np.array([0, 1, 0]), 0)
_BASE, _TARGET, _DRAFTER = _terms(_PROMPTS, DraftWork(num_tokens=np.array([0, 0, 1])))
TARGET_TOKEN, DRAFTER_TOKEN = _TARGET - _BASE, _DRAFTER - _BASE


class CostModel:
    def __init__(self) -> None:
        size = len(TARGET_TOKEN)
        # The normal equations of the steps so far, in which older steps weigh less.
        self.gram, self.moments = np.zeros((size, size)), np.zeros(size)
        self.coefficients, self.covariance = np.zeros(size), np.zeros((size, size))
        self.num_steps, self.noise = 0, FIRST_NOISE**2
        # The prior's unit: the mean logarithm of a step's time, less its share for many tokens.
        self.log_unit = 0.0
        # How far the steps since the last fit could move their own forecasts, as a share.
        self.news = 0.0
        self.was_surprised = False

    @property
    def prefill_seconds(self) -> float:
        """What one more token of text costs the drafter."""
        return float(self.coefficients @ DRAFTER_TOKEN) + 1e-12

    def seconds(self, target: TargetWork, draft: DraftWork) -> tuple[Any, Any]:
        """The forecast, and its standard error as a share of it."""
        return self._forecast(_terms(target, draft))

    def _forecast(self, terms: np.ndarray) -> tuple[Any, Any]:
        seconds = terms @ self.coefficients + 1e-12
        return seconds, np.sqrt(np.abs((terms @ self.covariance * terms).sum(-1))) / seconds

    def observe(self, target: TargetWork, draft: DraftWork, seconds: float) -> None:
        terms, seconds = _terms(target, draft), max(seconds, 1e-6)
        forecast, error = self._forecast(terms)
        # If it was no stall, the planner does the same again, and the next step shows that.
        is_decoding = target.num_tokens == target.num_reqs + target.num_verified
        is_surprise = is_decoding and self.num_steps and seconds > SURPRISE * forecast
        self.was_surprised = is_surprise and not self.was_surprised
        if self.was_surprised:
            return
        self.num_steps += 1
        log_unit = np.log(seconds / (1 + target.num_tokens / TYPICAL_TOKENS))
        self.log_unit += (log_unit - self.log_unit) / min(self.num_steps, MEMORY)
        # Errors are relative to the forecast, unless that is far off. So a stall weighs little.
        scale = min(max(forecast, seconds / SURPRISE), seconds * SURPRISE)
        share = self.noise / (self.noise + error**2) if scale == forecast else 0
        if share:
            miss = (seconds / forecast - 1) ** 2 * share
            self.noise += share * (miss - self.noise) / min(self.num_steps + 1, MEMORY**0.5)
        self.gram += np.outer(terms, terms) / scale**2 - self.gram / MEMORY
        self.moments += terms * seconds / scale**2 - self.moments / MEMORY
        self.news += 1 - share
        if self.news > REFIT_AT:
            self._fit()

    def _fit(self) -> None:
        unit, self.news = np.exp(self.log_unit) * UNIT, 0.0
        prior = np.eye(len(self.gram)) / unit**2
        # The drafter's token costs its share of the target's, give or take as much again.
        if usual := self.coefficients @ TARGET_TOKEN / DRAFTER_SPEED:
            excess = (DRAFTER_TOKEN - TARGET_TOKEN / DRAFTER_SPEED) / max(usual, unit * 1e-6)
            prior += np.outer(excess, excess)
        noise = max(self.noise, 1e-6)
        precision = self.gram / noise + prior
        self.covariance = np.linalg.inv(precision)
        self.coefficients = _solve_non_negative(
            precision, self.moments / noise + np.eye(len(prior))[3] * MEAN / unit, self.coefficients
        )


def _solve_non_negative(matrix: np.ndarray, wanted: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Lawson and Hanson's active sets. From the last fit, it mostly takes one round."""
    fit, active = start.copy(), start > 0
    for _ in range(len(fit)):
        while True:
            free = np.zeros(len(fit))
            free[active] = np.linalg.solve(matrix[active][:, active], wanted[active])
            if not (below := free < 0).any():
                break
            steps = np.where(below, fit, np.inf) / np.where(below, fit - free, 1)
            fit += (free - fit) * steps.min()
            active[steps.argmin()] = False
        fit = free
        slopes = np.where(active, 0, wanted - matrix @ fit) / np.sqrt(matrix.diagonal())
        if slopes.max() < 1e-6:
            break
        active[slopes.argmax()] = True
    return fit
