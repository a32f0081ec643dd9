"""What the planner is told, and what it answers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .costs import DraftWork, TargetWork


class Setup(NamedTuple):
    """What stays the same for the life of an engine."""

    # The values that a step's K may take, ascending. With only one, K is fixed.
    widths: Sequence[int]
    # Whether the drafter has a KV cache, and whether it can fill in positions that it skipped.
    has_kv_cache: bool = True
    catches_up: bool = True
    # Whether other requests may reuse a request's KV blocks, as prefix caching does.
    shares_blocks: bool = True
    # The length of text at which the drafter runs out of positions.
    context_len: int | None = None
    # Whether a step's output returns before its drafting has run, as on an accelerator.
    queues_work: bool = False
    # The most rows in one of the target's full graphs, in which all requests have the same K.
    graph_rows: int = 0
    # Whether the drafter does the work of the highest K for any but 0.
    always_drafts_all: bool = False
    # Whether it can be given `Prices`.
    trims: bool = False
    # Whether each draft pass waits for the other data-parallel ranks' passes. Every rank must then
    # make K of them, whatever its own requests need, and only the lengths to score may vary.
    drafts_in_lockstep: bool = False

    def num_drafted(self, k: Any) -> Any:
        """The drafts that the drafter makes for a K, or for an array of them."""
        return (k > 0) * self.widths[-1] if self.always_drafts_all else k


class Request(NamedTuple):
    """One request's part in a step."""

    id: str
    # The target computes `num_rows` positions from `begin`, and `num_scored` of them hold drafts.
    # Under async scheduling `begin` is an upper bound: drafts still in flight may be rejected.
    begin: int
    num_rows: int
    num_scored: int
    # The tokens known so far, prompt included, and how many of them were generated.
    length: int
    num_generated: int
    max_tokens: int
    switched_off: bool = False
    # Whether it has just been given its blocks: on arrival, or after preemption.
    is_new: bool = False

    @property
    def is_prompt(self) -> bool:
        return self.num_rows > 1 + self.num_scored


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


class Prices(NamedTuple):
    """What more drafting costs, in the tokens that the engine would make in that time."""

    # Of scoring one more draft, by the number that the batch has already.
    rows: Sequence[float]
    draft_pass: float


class DraftingDone(NamedTuple):
    """What a drafter did under prices."""

    num_passes: int
    # The rows that it drafted from.
    num_rows: int


class DraftPlan(NamedTuple):
    """What follows the target's pass in one step. The default skips nothing."""

    # The drafter makes this many drafts for the batch. The target will score, for each request,
    # only the first `lengths[id]`.
    num_drafts: int = 0
    lengths: Mapping[str, int] = {}
    # Requests that take no drafts, but get `num_drafts` blank rows in their next step, so that the
    # batch keeps its full graph. And the requests whose rows in this step are such blanks.
    padded: frozenset[str] = frozenset()
    blank: frozenset[str] = frozenset()
    # Whether the drafter does not run at all.
    skips: bool = False
    # Requests that must first catch up, and the position from which each lacks draft KV.
    catch_up: Mapping[str, int] = {}
    # Where those stop whose backlog is too long for one step.
    catch_up_ends: Mapping[str, int] = {}
    # With these, a length is only a ceiling, and the drafter ends a draft when more does not pay.
    prices: Prices | None = None
    # Requests whose prompt rows the drafter leaves out.
    skipped_prompts: frozenset[str] = frozenset()
    # For a drafter that copies from earlier answers: each request's scope, and the scope and the
    # tokens of each answer that has ended since the last step. The scheduler adds these.
    scopes: Mapping[str, int] = {}
    answers: Sequence[tuple[int, Sequence[int]]] = ()
    # The sizes that the step's time is later booked to.
    work: tuple[TargetWork, DraftWork] | None = None


class StepRecord(NamedTuple):
    """How a planned step went."""

    plan: DraftPlan
    # From the previous step's output to this one's, less any time that the engine stood idle.
    seconds: float
    # For each request that had drafts scored: how many, and how many of them were accepted.
    verdicts: Mapping[str, tuple[int, int]]
    drafting: DraftingDone | None = None
