"""Learns how long a step takes, from the steps that the engine runs anyway.

Time is a sum of terms with coefficients that cannot be negative. The target's part is convex in its
rows, as a roofline is, so whatever has not been measured is taken to be cheap and gets tried.
"""

from typing import NamedTuple

import numpy as np

# The row counts at which a further row may start to cost more.
KNEES = np.array([0, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024])
# A step that is this much slower than usual counts as no slower.
STALL = 1.2
MAX_KINDS = 96
REFIT_EVERY = 16


class Step(NamedTuple):
    num_reqs: int
    # The target's rows, and how many of those hold drafts.
    num_rows: int
    num_scored: int
    # The mean length of the requests.
    context: float
    # K: the drafts made for each request's next step.
    num_drafts: int
    # The tokens that the drafter reads. None at all while it rests.
    num_read: int

    @classmethod
    def steady(cls, num_reqs: int, context: float, k: int) -> "Step":
        rows = num_reqs * (k + 1)
        return cls(num_reqs, rows, num_reqs * k, context, k, rows if k else 0)

    def terms(self) -> np.ndarray:
        reqs, rows, scored, context, k, read = self
        target = 1, reqs + scored, reqs * context, rows * context
        drafter = read > 0, k, read, reqs * k, reqs * k * context
        return np.concatenate([target, drafter, np.maximum(rows - KNEES, 0)])

    def kind(self) -> tuple[int, ...]:
        sizes = self.num_reqs, self.num_rows, self.num_read
        return self.num_drafts, *(round(4 * np.log1p(size)) for size in sizes)


class CostModel:
    def __init__(self) -> None:
        # For each kind of step, least recent first: a count, and its mean terms and seconds.
        # A kind keeps its place however rare it becomes, since rare ones tell costs apart.
        self.kinds: dict[tuple[int, ...], tuple[int, np.ndarray]] = {}
        self.coefficients = np.zeros_like(Step.steady(1, 0, 0).terms())
        self.surprises: dict[tuple[int, ...], float] = {}
        self.since_fit = 0

    def seconds(self, step: Step) -> float:
        return max(float(step.terms() @ self.coefficients), 1e-6)

    def observe(self, step: Step, seconds: float) -> None:
        kind = step.kind()
        # A surprise in decoding is believed when it comes again, as it will if it is real.
        is_decoding = step.num_read <= step.num_rows == step.num_reqs + step.num_scored
        is_new = kind not in self.kinds and kind not in self.surprises
        if is_decoding and is_new and seconds > 2 * self.seconds(step):
            self.surprises[kind] = seconds
            return
        seconds = min(seconds, self.surprises.pop(kind, seconds))
        sample = np.append(step.terms(), max(seconds, 1e-6))
        count, mean = self.kinds.pop(kind, (0, sample))
        usual = mean[-1] * self.seconds(step) / max(mean[:-1] @ self.coefficients, 1e-6)
        if STALL * sample[-1] < usual and count < 3:  # What came before was a pause or a compile.
            count = 0
        sample[-1] = min(sample[-1], STALL * usual)
        count = min(count + 1, 8)
        self.kinds[kind] = count, mean + (sample - mean) / count
        if len(self.kinds) > MAX_KINDS:
            del self.kinds[next(iter(self.kinds))]
        self.since_fit += 1
        if self.since_fit >= (REFIT_EVERY if count == 8 else len(self.kinds) // 16):
            self._fit()

    def _fit(self) -> None:
        """By relative error, under which a step that stalled can be wrong by no more than 1."""
        counts, means = map(np.array, zip(*self.kinds.values(), strict=True))
        weights = np.sqrt(counts)
        terms = means[:, :-1] / means[:, -1:] * weights[:, None]
        scales = np.linalg.norm(terms, axis=0) + 1e-30
        self.coefficients = _fit_non_negative(terms / scales, weights) / scales
        self.since_fit = 0


def _fit_non_negative(terms: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Least squares by Lawson and Hanson's active sets, for columns of unit length."""
    size = terms.shape[1]
    gram, moments = terms.T @ terms + 1e-7 * np.eye(size), terms.T @ wanted
    fit, active = np.zeros(size), np.zeros(size, bool)
    for _ in range(size):
        slopes = np.where(active, 0, moments - gram @ fit)
        # Among terms that explain as much, the earliest is the most hopeful.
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
