"""Learns how long a step takes, from the steps that the engine runs anyway.

Time is a sum of terms with positive coefficients. The target's tokens enter as rooflines: each
costs the same up to its knee, and in proportion after it. The fit is Bayesian least squares on
relative error, so it also says how uncertain each forecast is, and that guides exploration.
"""

from typing import Any

import numpy as np

from ...values import DraftWork, TargetWork

# In tokens. More knees follow a curve better, and take longer to learn.
KNEES = 2.0 ** np.arange(11)
# The prior: each term may cost about as much as a whole step once it has so many tokens, and
# attention about as much as all else at this length. Measurements soon outweigh both.
TYPICAL_TOKENS, TYPICAL_CONTEXT = 32, 2048
# And the drafter is about so many times as fast as the target. While both read every prompt, their
# times cannot be told apart.
DRAFTER_SPEED = 12
# Keeps coefficients positive. More is a prior that every term costs something; with less, what has
# not been measured is expected to be free.
BARRIER = 0.2
# The fit averages about this many steps. More is steadier, and slower to follow a change.
MEMORY = 1000
# A step that takes this multiple of its forecast may have stalled, or compiled a kernel.
SURPRISE = 2
# The relative noise in a step's time, until it has been measured.
FIRST_NOISE = 0.1
# A fit takes time, so it waits until the new steps weigh this much against what is known of them.
REFIT_AT = 0.05


def _terms(target: TargetWork, draft: DraftWork) -> np.ndarray:
    """[..., terms], each scaled so that the prior has the same spread for all."""
    context, (num_passes, num_drafts) = target.context / TYPICAL_CONTEXT, draft.cost
    by_token = (
        target.num_reqs + target.num_verified,  # Logits.
        target.num_reqs * context,  # Attention reads each request's KV cache,
        target.num_tokens * context,  # and computes for each token.
        draft.num_tokens + num_drafts,
        num_drafts / DRAFTER_SPEED,
        num_drafts * context / DRAFTER_SPEED,
    )
    # A pass also has launches, which do not shrink with the model.
    passes = (it / DRAFTER_SPEED**0.5 for it in (num_passes, draft.catches_up))
    columns = *by_token, 1, target.is_ragged, *passes
    terms = np.empty((*np.broadcast(*columns).shape, len(columns) + len(KNEES)))
    for index, column in enumerate(columns):
        terms[..., index] = column
    terms[..., : len(by_token)] /= TYPICAL_TOKENS
    terms[..., len(columns) :] = np.maximum(np.divide.outer(target.num_tokens, KNEES), 1)
    return terms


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
        # The variance of a step's time, relative to its forecast.
        self.noise = FIRST_NOISE**2
        # The prior's unit is the time of a small step. This is the mean logarithm of an estimate.
        self.log_unit = 0.0
        self.num_steps, self.unfitted_weight, self.was_surprised = 0, 0.0, False

    @property
    def token_seconds(self) -> float:
        """What one more token of a long prompt costs the target."""
        return float(self.coefficients @ TARGET_TOKEN)

    @property
    def prefill_seconds(self) -> float:
        """And what it costs the drafter."""
        return float(self.coefficients @ DRAFTER_TOKEN)

    @property
    def slowest_prefill_seconds(self) -> float:
        """For where too low a figure would stall the streams."""
        return max(self.prefill_seconds, self.token_seconds / DRAFTER_SPEED)

    def seconds(self, target: TargetWork, draft: DraftWork) -> tuple[Any, Any]:
        """The forecast, and its standard error as a share of it."""
        return self._forecast(_terms(target, draft))

    def _forecast(self, terms: np.ndarray) -> tuple[Any, Any]:
        seconds = terms @ self.coefficients
        return seconds, np.sqrt(np.abs((terms @ self.covariance * terms).sum(-1))) / seconds

    def observe(self, target: TargetWork, draft: DraftWork, seconds: float) -> None:
        terms, seconds = _terms(target, draft), max(seconds, 1e-6)
        forecast, error = self._forecast(terms) if self.num_steps else (seconds, np.inf)
        # A decoding step that is a surprise is left out once. If it was no stall, the planner does
        # the same again, and the next step shows that. Prompts seldom recur, so they always count.
        is_decoding = target.num_tokens == target.num_reqs + target.num_verified
        self.was_surprised = (
            is_decoding and seconds > SURPRISE * forecast and not self.was_surprised
        )
        if self.was_surprised:
            return
        self.num_steps += 1
        log_unit = np.log(seconds / (1 + target.num_tokens / TYPICAL_TOKENS))
        self.log_unit += (log_unit - self.log_unit) / min(self.num_steps, MEMORY)

        # Errors are relative to the forecast, unless that is far off. So a stall weighs little.
        scale = min(max(forecast, seconds / SURPRISE), seconds * SURPRISE)
        self.gram += np.outer(terms, terms) / scale**2 - self.gram / MEMORY
        self.moments += terms * seconds / scale**2 - self.moments / MEMORY
        # The share of this step's error that is noise, and not the forecast's own.
        share = self.noise / (self.noise + error**2) if scale == forecast else 0
        sample = max(share * (seconds / forecast - 1) ** 2, 1e-6)
        self.noise += share * (sample - self.noise) / min(self.num_steps + 1, MEMORY**0.5)
        self.unfitted_weight += 1 - share
        if self.unfitted_weight > REFIT_AT:
            self._fit()

    def _fit(self) -> None:
        unit, size, self.unfitted_weight = np.exp(self.log_unit), len(self.gram), 0.0
        precision = self.gram / self.noise + np.eye(size) / unit**2
        fit = self.coefficients if self.num_steps > 1 else np.full(size, unit / size)
        # The drafter's token costs its share of the target's, give or take as much again.
        excess = (DRAFTER_SPEED * DRAFTER_TOKEN - TARGET_TOKEN) / (fit @ TARGET_TOKEN)
        precision += np.outer(excess, excess)
        self.coefficients, self.covariance = _solve(precision, self.moments / self.noise, fit)


def _solve(
    precision: np.ndarray, moments: np.ndarray, fit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method with a logarithmic barrier, from `fit`. Returns it and its covariance."""
    for _ in range(2 * len(fit)):
        curvature = precision + np.diag(BARRIER / fit**2)
        growth = np.linalg.solve(curvature, moments - precision @ fit + BARRIER / fit) / fit
        # No coefficient may lose more than nine tenths in one round.
        fit = fit * (1 + growth / max(1, -growth.min() / 0.9))
        if np.abs(growth).max() < 0.3:
            break
    # A coefficient that the data press against zero is spread exponentially, at that slope.
    return fit, np.linalg.inv(precision + np.diag((BARRIER / fit) ** 2))
