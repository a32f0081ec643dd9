"""The values that the config, the scheduler and the workers share. They need no torch or vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Why a request ended without a single draft verified.
SWITCHED_OFF, PAST_CONTEXT, NOT_WORTHWHILE, TOO_SHORT = REASONS = (
    "switched_off",
    "past_context",
    "not_worthwhile",
    "too_short",
)

# Where a draft may come from.
DRAFTER, PREDICTION, GRAMMAR, REPEATS, ANSWERS = SOURCES = (
    "drafter",
    "prediction",
    "grammar",
    "repeats",
    "answers",
)
# The most drafts that a source may give a request in a step, where that can be more than K.
LONGEST_DRAFT = 32


class Needs(NamedTuple):
    """All that the config, the scheduler and the planner know about a drafter."""

    kv_cache: bool = True
    # Whether it takes the target's hidden states.
    target_features: bool = False
    # Whether one pass gives all of a step's drafts.
    parallel: bool = False
    # Whether each position is fed the token after its own, as in EAGLE.
    reads_ahead: bool = False
    # Whether it makes the most drafts that it can, or none, so that a lower K saves it nothing.
    always_drafts_all: bool = False
    # Whether it has layers with a recurrent state.
    recurrent: bool = False
    # Whether it can end each draft by its own confidence, given the planner's costs.
    can_trim: bool = False
    # Whether its passes take part in the target's data-parallel collectives.
    joins_collectives: bool = False

    @property
    def catches_up(self) -> bool:
        """Whether it can fill in draft KV later. The target's features last only for their step."""
        return self.kv_cache and not self.target_features

    def extra_tokens(self, k: int) -> int:
        """How many more tokens than the target's a request has in the drafter's first pass."""
        if not (self.kv_cache and k):
            return 0
        return (k if self.parallel else 1) - self.reads_ahead

    def num_passes(self, k: Any) -> Any:
        """For a K, or an array of them. A KV cache takes a pass to keep up, even with no drafts."""
        passes = 1 * (k > 0) if self.parallel else k
        return passes + self.kv_cache * (k == 0)


class DraftCost(NamedTuple):
    """What a step's drafting took, apart from reading prompts and catching up."""

    num_passes: Any = 0
    # The tokens that it drafted for the whole batch, including any that it then left out.
    num_drafts: Any = 0


class TargetWork(NamedTuple):
    """The size of the target's pass. To describe many at once, fields may be arrays."""

    num_reqs: Any
    # The mean length of the requests.
    context: float
    # The tokens that it computes, and how many of them are drafts to verify.
    num_tokens: Any
    num_verified: Any
    # Whether requests that differ in K keep a decoding step out of its graph.
    is_ragged: Any = False


class DraftWork(NamedTuple):
    """The size of one step's drafting. The default is none."""

    cost: DraftCost = DraftCost()
    # The tokens of text that the drafter takes in, those of catching up included.
    num_tokens: Any = 0
    catches_up: bool = False


class MarginalCosts(NamedTuple):
    """What more drafting costs, in the tokens that the engine would generate in that time."""

    # Of verifying one more draft, by the number that the batch has already.
    verification: Sequence[float]
    draft_pass: float


class Expected(NamedTuple):
    """A source's tokens for one request, which take the place of the drafter's."""

    source: str
    # The first is the last token that the scheduler knows, which is at this position. Under async
    # scheduling the text has gone further, and the drafts start from wherever it has got to.
    tokens: Sequence[int]
    position: int


class DraftPlan(NamedTuple):
    """What follows the target's pass in one step. The default skips nothing."""

    # The drafter makes this many drafts for the batch. The target will verify, for each request,
    # at most the first `lengths[id]`.
    num_drafts: int = 0
    lengths: Mapping[str, int] = {}
    # Requests that take no drafts, but get `num_drafts` blank ones in their next step, so that the
    # batch keeps its full graph. And the requests whose drafts in this step are such blanks.
    padded: frozenset[str] = frozenset()
    blank: frozenset[str] = frozenset()
    # Whether the drafter does not run at all.
    skips: bool = False
    # Requests that must first catch up, and the position from which each lacks draft KV.
    catch_up: Mapping[str, int] = {}
    # Where those stop whose backlog is too long for one step.
    catch_up_ends: Mapping[str, int] = {}
    # With these, the drafter trims: it ends each draft where one more token would not pay.
    costs: MarginalCosts | None = None
    # Requests whose prompt tokens the drafter leaves out.
    skipped_prompts: frozenset[str] = frozenset()
    # The requests whose drafts in this step are a source's.
    expected: Mapping[str, Expected] = {}
    # The sizes that the step's time is later booked to. The drafter will report its own cost.
    work: tuple[TargetWork, DraftWork] | None = None


class Drafts(NamedTuple):
    """What every drafter returns."""

    # A tensor of [requests, the plan's `num_drafts`]. It stays in the worker.
    tokens: Any
    # How many of each request's drafts the target is to verify.
    lengths: Mapping[str, int]
    cost: DraftCost
    # The runner adds the most drafts that it can verify for a request.
    reach: int = 0
    # And in a pipeline, how long the step would have taken with no other in flight.
    seconds: float = 0.0
    # And whether the step also did work that is done only once, so that its time says nothing.
    warms_up: bool = False
