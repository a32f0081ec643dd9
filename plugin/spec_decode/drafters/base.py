"""What the proposer needs to know about a checkpoint format."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar


class Drafter(ABC):
    name: ClassVar[str]
    # Fills the rows after a request's newest token.
    mask_token_id = 0

    @classmethod
    @abstractmethod
    def recognise(cls, hf_config: Any) -> "Drafter | None":
        """A drafter if the checkpoint has this format. Raises if it has, but cannot be used."""

    @abstractmethod
    def drafts_per_pass(self, num_drafts: int) -> int:
        """How many of a step's drafts one forward pass gives."""
