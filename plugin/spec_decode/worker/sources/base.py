"""What every source does."""

from ...values import DraftPlan
from ..step import DraftContext
from .matching import Match


class Source:
    def receive(self, plan: DraftPlan) -> None:
        """It is called in every step, even one without drafts."""

    def expect(self, context: DraftContext, plan: DraftPlan) -> Match:
        """The plan's number of tokens after each request's text."""
        raise NotImplementedError
