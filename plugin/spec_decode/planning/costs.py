"""Learns how long a step takes, from the steps that the engine runs anyway.

Time is a sum of terms whose coefficients cannot be negative. The target's time is convex in its
rows, as a roofline is. So work that has not been measured is taken to be cheap, and gets tried.
"""

import math
from typing import Any, NamedTuple

import numpy as np

# The row counts at which a further row may start to cost more.
KNEES = np.array([0, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024])
# Steps of about the same size form a bucket. Finer buckets follow a knee better, but fill slower.
BUCKETS_PER_E_FOLD = 4
MAX_BUCKETS = 96
# A bucket averages about this many steps. More is steadier, and slower to follow a change.
BUCKET_MEMORY = 8
# Clamp outliers to this multiple of the bucket's mean: a stall must not skew the fit.
STALL = 1.2
# A bucket with fewer steps than this may hold only a stall or a compile, and a fast step resets it.
UNCONFIRMED = 3
# A new size of step that takes this multiple of its forecast is believed only when it recurs.
SURPRISE = 2
# A fit takes a millisecond or so. Steps in full buckets change it little.
REFIT_EVERY = 16
# A ridge penalty on the terms for logits and attention. Until requests have varied in number and
# length, a constant fits as well as they do, and they would be extrapolated on no evidence.
PENALTY, PENALISED = 0.005, slice(1, 5)
# A busy server may have a prompt in every step. After this many, the fit is used all the same.
LONGEST_WAIT = 32


class TargetWork(NamedTuple):
    """The size of the target's pass. To price many at once, fields may be arrays."""

    num_reqs: Any
    # The mean length of the requests.
    context: float
    # The rows, and how many of them hold drafts.
    num_rows: Any
    num_scored: Any
    # Whether requests that differ in K keep a decoding step out of its graph.
    is_ragged: Any = False


class DraftWork(NamedTuple):
    """The size of one step's drafting. The default is none."""

    num_reqs: Any = 0
    context: float = 0.0
    num_drafts: Any = 0
    # The rows that the drafter takes in before it drafts, those of catching up included.
    num_rows: Any = 0
    catches_up: bool = False


def _terms(target: TargetWork, draft: DraftWork) -> tuple[Any, ...]:
    """All but those of the knees. Where several would explain a time, the fit takes the first."""
    drafts = draft.num_reqs * draft.num_drafts
    return (
        1,
        target.num_reqs + target.num_scored,  # The rows that need logits.
        target.num_reqs * target.context,
        target.num_rows * target.context,
        drafts * draft.context,
        draft.num_rows > 0,
        draft.num_drafts,
        draft.num_rows,
        drafts,
        draft.catches_up,
        target.is_ragged,
    )


def _bucket(target: TargetWork, draft: DraftWork) -> tuple[int, ...]:
    sizes = target.num_reqs, target.num_rows, draft.num_rows, math.sqrt(target.context)
    rounded = (round(BUCKETS_PER_E_FOLD * math.log1p(size)) for size in sizes)
    return draft.num_drafts, draft.catches_up, target.is_ragged, *rounded


class CostModel:
    def __init__(self) -> None:
        # For each bucket, least recent first: a count, and its mean terms followed by its seconds.
        # A bucket keeps its weight however rare it becomes, since rare ones tell costs apart.
        self.buckets: dict[tuple[int, ...], tuple[int, np.ndarray]] = {}
        self.surprises: dict[tuple[int, ...], float] = {}
        num_terms = len(_terms(TargetWork(0, 0, 0, 0), DraftWork())) + len(KNEES)
        self.coefficients, self.penalties = np.zeros((2, num_terms))
        self.penalties[PENALISED] = PENALTY
        self.since_fit, self.num_steps, self.has_timed_decoding = 0, 0, False

    @property
    def is_ready(self) -> bool:
        """Full steps of prompts all have about the same size, so alone they make rows look free."""
        return self.has_timed_decoding or self.num_steps >= LONGEST_WAIT

    def seconds(self, target: TargetWork, draft: DraftWork) -> Any:
        terms = zip(self.coefficients.tolist(), _terms(target, draft), strict=False)
        past_knees = np.maximum(np.subtract.outer(target.num_rows, KNEES), 0)
        rows = past_knees @ self.coefficients[-len(KNEES) :]
        return sum((weight * term for weight, term in terms if weight), rows + 1e-9)

    def observe(self, target: TargetWork, draft: DraftWork, seconds: float) -> None:
        bucket = _bucket(target, draft)
        terms = np.concatenate([_terms(target, draft), np.maximum(target.num_rows - KNEES, 0)])
        forecast = terms @ self.coefficients + 1e-9
        is_new = bucket not in self.buckets and bucket not in self.surprises
        # Sizes of prompts seldom recur, so those are believed at once.
        recurs = target.num_rows == target.num_reqs + target.num_scored and not draft.catches_up
        if is_new and recurs and seconds > SURPRISE * forecast:
            self.surprises[bucket] = seconds
            return

        seconds = min(seconds, self.surprises.pop(bucket, seconds))
        sample = np.append(terms, max(seconds, 1e-6))
        count, mean = self.buckets.pop(bucket, (0, sample))
        usual = mean[-1] * forecast / (mean[:-1] @ self.coefficients + 1e-9)
        if STALL * seconds < usual and count < UNCONFIRMED:
            count = 0
        sample[-1] = min(sample[-1], STALL * usual)
        count = min(count + 1, BUCKET_MEMORY)
        self.buckets[bucket] = count, mean + (sample - mean) / count
        if len(self.buckets) > MAX_BUCKETS:
            del self.buckets[next(iter(self.buckets))]

        self.has_timed_decoding |= recurs
        self.num_steps += 1
        self.since_fit += 1
        # While there are few buckets, each step in an unfilled one matters.
        wait = REFIT_EVERY if count == BUCKET_MEMORY else len(self.buckets) // REFIT_EVERY
        if self.since_fit >= wait:
            self._fit()

    def _fit(self) -> None:
        """Minimises relative error, under which a step that stalled is wrong by at most 1."""
        counts, means = map(np.array, zip(*self.buckets.values(), strict=True))
        weights = np.sqrt(counts)
        terms = means[:, :-1] / means[:, -1:] * weights[:, None]
        scales = np.linalg.norm(terms, axis=0) + 1e-30
        self.coefficients = _fit_non_negative(terms / scales, weights, self.penalties) / scales
        self.since_fit = 0


def _fit_non_negative(terms: np.ndarray, wanted: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Least squares by Lawson and Hanson's active sets, for columns of unit length.

    Early on there are fewer buckets than terms, and many fits are exact. A library's solver would
    return any of them. This one prefers the earliest terms, under which drafts look cheapest.
    """
    size = terms.shape[1]
    gram, moments = terms.T @ terms + np.diag(penalties + 1e-7), terms.T @ wanted
    fit, active = np.zeros(size), np.zeros(size, bool)
    for _ in range(size):
        slopes = np.where(active, 0, moments - gram @ fit)
        best = np.argmax(slopes >= slopes.max() * (1 - 1e-6))
        if slopes[best] < 1e-4:
            break
        active[best] = True
        while True:
            free = np.zeros(size)
            free[active] = np.linalg.solve(gram[active][:, active], moments[active])
            if not (below := active & (free < 0)).any():
                break
            fit += (free - fit) * (fit[below] / (fit - free)[below]).min()
            active &= fit > 1e-12
        fit = free
    return fit
