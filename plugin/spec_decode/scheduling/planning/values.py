"""What the planner is told."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...values import DraftCost, DraftPlan, Drafts, Expected, Needs


class Setup(NamedTuple):
    """What stays the same for the life of an engine."""

    # The values that a step's K may take, ascending. With only one, K is fixed.
    k_values: Sequence[int]
    needs: Needs = Needs()
    # Whether the drafter may skip positions, and fill in their KV later.
    catches_up: bool = True
    # Whether other requests may reuse a request's KV blocks, as prefix caching does.
    shares_blocks: bool = True
    # The length of text at which the drafter runs out of positions.
    context_len: int | None = None
    # The most tokens in one of the target's full graphs, in which all requests have the same K.
    graph_tokens: int = 0
    # Whether the drafter is given `MarginalCosts`, and ends each draft by them.
    trims: bool = False
    # Whether each draft pass waits for the other data-parallel ranks' passes. Every rank must then
    # make K of them, whatever its own requests need, and only the lengths to verify may vary.
    drafts_in_lockstep: bool = False
    # Whether the sources find all that the drafter would, so that it need never run.
    has_only_sources: bool = False
    # Whether the drafter reads the end of a prompt only once the first token has been sent.
    puts_off_prompts: bool = False


class Request(NamedTuple):
    """One request's part in a step."""

    id: str
    # The target computes `num_tokens` positions from `begin`, of which `num_verified` hold drafts.
    # Under async scheduling `begin` is an upper bound: drafts still in flight may be rejected.
    begin: int
    num_tokens: int
    num_verified: int
    # The tokens known so far, prompt included, and how many of them were generated.
    length: int
    num_generated: int
    max_tokens: int
    switched_off: bool = False
    # Whether it has just been given its blocks: on arrival, or after preemption.
    is_new: bool = False
    # The chance that its next step will want the drafter's drafts, for lack of a source's.
    need: float = 1.0
    # The name of its LoRA adapter, if any.
    adapter: str = ""

    @property
    def is_prompt(self) -> bool:
        return self.num_tokens > 1 + self.num_verified


class Batch(NamedTuple):
    requests: Sequence[Request]
    # K, where it is fixed or comes from the user's table.
    fixed_k: int
    # Requests that are not in this step but will soon share the batch.
    num_joining: int = 0
    # False if no request can use a draft next step, as in the middle of a long prompt.
    uses_drafts: bool = True
    # The (source, destination) ids of KV blocks that are copied before the step.
    block_copies: Sequence[tuple[int, int]] = ()
    # The requests whose drafts in this step are a source's.
    expected: Mapping[str, Expected] = {}


class Offer(NamedTuple):
    """What a source expects for a request's coming step."""

    # Each token's chance of being right, if those before it are.
    rates: Sequence[float]
    # The most that may be verified.
    most: int
    # The chance that the steps in flight leave the text where these start.
    is_reached: float = 1.0
    # How many of them the drafter is known to have drafted too.
    num_agreed: int = 0


class StepRecord(NamedTuple):
    """How a planned step went."""

    plan: DraftPlan = DraftPlan()
    # From the previous step's output to this one's, less any time that the engine stood idle.
    seconds: float = 0.0
    # For each request that had drafts verified: how many, and how many of them were accepted.
    verdicts: Mapping[str, tuple[int, int]] = {}
    # What the drafter then made.
    drafts: Drafts = Drafts(None, {}, DraftCost())
    # Whether that drafting was still to run, so that it is the next step's seconds that hold it.
    is_drafting_queued: bool = False


class Verdict(NamedTuple):
    """What became of one request's draft."""

    num_verified: int
    num_accepted: int
    # Whether the drafter ended it before the plan's length.
    was_trimmed: bool = False
