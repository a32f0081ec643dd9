"""Counts where drafts come from, and the drafting that does not happen or does not help."""

from collections import Counter
from collections.abc import Iterable

from ...values import DRAFTER, TOO_SHORT
from .values import StepRecord, Verdict

# Acceptance is near zero if at most this share of first drafts was accepted, of at least so many.
NEAR_ZERO, ENOUGH_DRAFTS = 0.02, 20
# The drafter's rate averages about so many tokens, and at first has one miss in this many.
MEMORY, FIRST_WEIGHT = 200, 4


class Tally:
    def __init__(self) -> None:
        # For each running request: why it has had no drafts so far, or None once it has had some.
        self.reasons: dict[str, str | None] = {}
        self.undrafted: Counter[str] = Counter()
        self.verified: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self.num_verified = self.num_accepted = 0
        # Of the drafter's recent tokens, those that were judged and those that were wrong.
        self.num_judged, self.num_wrong = float(FIRST_WEIGHT), 1.0

    def note(self, request_id: str, reason: str | None) -> None:
        if self.reasons.get(request_id, TOO_SHORT):
            self.reasons[request_id] = reason

    def finish(self, request_id: str) -> None:
        if reason := self.reasons.pop(request_id, None):
            self.undrafted[reason] += 1

    def take_undrafted(self) -> Counter[str]:
        """The requests that ended without drafts since the last call, by reason."""
        counts, self.undrafted = self.undrafted, Counter()
        return counts

    def count_by_source(self, record: StepRecord) -> None:
        for name, (num_verified, num_accepted) in record.verdicts.items():
            if name not in record.plan.blank:
                expected = record.plan.expected.get(name)
                self.verified[source := expected.source if expected else DRAFTER] += num_verified
                self.accepted[source] += num_accepted

    def take_by_source(self) -> tuple[Counter[str], Counter[str]]:
        """The drafts that were verified since the last call, and those accepted."""
        counts, self.verified, self.accepted = (self.verified, self.accepted), Counter(), Counter()
        return counts

    def observe(self, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            self.num_verified += verdict.num_verified > 0
            self.num_accepted += verdict.num_accepted > 0
            is_wrong = verdict.num_accepted < verdict.num_verified
            kept = (1 - 1 / MEMORY) ** (count := verdict.num_accepted + is_wrong)
            self.num_judged = kept * self.num_judged + count
            self.num_wrong = kept * self.num_wrong + is_wrong

    @property
    def drafters_rate(self) -> float:
        """The chance that one of its drafts is right, if those before it are."""
        return 1 - self.num_wrong / self.num_judged

    @property
    def acceptance_is_near_zero(self) -> bool:
        return (
            self.num_verified >= ENOUGH_DRAFTS
            and self.num_accepted <= NEAR_ZERO * self.num_verified
        )
