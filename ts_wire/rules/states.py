"""How calls change an engine: the whole state machine, and each revision's table.

Theory of operation
-------------------

An engine's scheduler is in one of three modes.

    OPEN      It admits new requests, and steps those that run.
    CLOSED    It holds new requests back, but steps those that run.
    FROZEN    It holds new requests back, and steps nothing.

A `keep` pause freezes it and is answered at once. A `wait` or `abort` pause, and a release of
memory, close it and start a *drain*: they are answered only when no request runs any more. An
`abort` pause hurries that along by ending every request, held ones too. When a release has drained,
its regions are freed and the scheduler freezes, since a step would touch them.

           keep                         wait, abort, release
    FROZEN <--------------- OPEN ---------------------------> CLOSED, draining
       |                    ^  ^                                 |         |
       +--------------------+  +------ resume -------- CLOSED <--+         +--> FROZEN, asleep
              resume                                      a pause drained    a release drained

There is one drain at a time. A resume during it makes it fail. A sleeping engine ignores resumes;
it opens when its last region is woken.

Nothing here changes in place. `decide` takes a state and a request, and returns a `Decision` with
the next state. It first runs down the revision's list of refusals for that operation; the first
that applies is the answer, and nothing changes. Otherwise the operation's transition applies. The
caller knows the requests, so it says whether any pins the cache, and calls `drained` once none
runs.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, get_args

from ts_wire.messages import control
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.rules.requests import RESERVED_POSITIONS, objection_to_operation
from ts_wire.text import quoted

Pause: TypeAlias = control.PauseSchedulerReqInput
Resume: TypeAlias = control.ResumeSchedulerReqInput
Release: TypeAlias = control.ReleaseMemoryOccupationReqInput
Wake: TypeAlias = control.ResumeMemoryOccupationReqInput
# The operations that change whether an engine admits and steps requests.
Switch: TypeAlias = Pause | Resume | Release | Wake
# Those that stop it. Their replies may come only after a drain: see `drains`.
Stopper: TypeAlias = Pause | Release
WeightLoad: TypeAlias = (
    control.UpdateWeightFromDiskReqInput
    | control.UpdateWeightsFromDistributedReqInput
    | control.UpdateWeightsFromTensorReqInput
    | control.UpdateWeightsFromMooncakeReqInput
)

# What a release without tags frees. An engine that can also free `nccl` may add that.
USUAL_REGIONS = frozenset({"weights", "kv_cache"})
# A flush that is called by name is tried again for its timeout, and at least this long.
SHORTEST_FLUSH_SECONDS = 2.0
CACHE_IS_PINNED = "the cache cannot be flushed while requests that run, or are frozen, use it"
RESUMED_TOO_SOON = "resumed before it had drained"


class Mode(enum.Enum):
    OPEN = enum.auto()
    CLOSED = enum.auto()
    FROZEN = enum.auto()


@dataclass(frozen=True, slots=True)
class EngineState:
    """All that calls change. The defaults are an engine that has just started.

    Attributes:
        drain: The pause or release that is answered once no request runs.
        is_asleep: A release has drained. In release 0.1.1 even one of no regions counts.
        groups: The names of the weight groups that the engine has joined.
    """

    mode: Mode = Mode.OPEN
    drain: Pause | Release | None = None
    released: frozenset[str] = frozenset()
    is_asleep: bool = False
    groups: frozenset[str] = frozenset()
    is_profiling: bool = False
    weight_version: str | None = None


class Decision(NamedTuple):
    """What an engine does about a request.

    Attributes:
        state: The next state. If its `drain` is this request, the answer waits for `drained`.
        refusal: Why the answer is no.
        aborts: Every request ends, with an `abort` row.
        cancels: The drain that was pending fails with `RESUMED_TOO_SOON`, before this is answered.
    """

    state: EngineState
    refusal: str | None = None
    aborts: bool = False
    cancels: bool = False


class Case(NamedTuple):
    """What a refusal may depend on."""

    revision: "Revision"
    state: EngineState
    request: Any
    is_cache_pinned: bool


Refusal: TypeAlias = Callable[[Case], str | None]


@dataclass(frozen=True, slots=True)
class Revision:
    """One generation of engines.

    Attributes:
        refusals: For each operation, the reasons to refuse it, in the order in which they count.
        supports: Whether it carries an operation out. It refuses the others.
        takes_gateway_control: Calls travel on the gateway link too.
        takes_gateway_stop_strings: Jobs on the gateway link may have stop strings.
        takes_sessions: A job may name a session.
        any_wake_resumes: Waking memory ends a pause even if nothing slept.
        ends_held_at_once: If not, a held request that is aborted lingers until the resume. It then
            gets an `abort` row, unless the last to abort it was the frontend. A frozen one lingers
            likewise, in the cache, until steps go on.
        early_abort_seconds: For this long, an abort of an unknown id ends a job that comes later.
        reserved_positions: How many of `max_model_len` neither prompt nor output may fill.
        fewest_tokens: What a request gets that has room for none.
        length_wins: A stop token that is also the last one allowed ends with `length`.
        heeds_min_new_tokens: A stop token counts only once that many have come.
    """

    name: str
    regions: frozenset[str]
    refusals: Mapping[type, tuple[Refusal, ...]]
    supports: Callable[[type], bool]
    takes_gateway_control: bool
    takes_gateway_stop_strings: bool
    takes_sessions: bool
    any_wake_resumes: bool
    ends_held_at_once: bool
    early_abort_seconds: float
    reserved_positions: int
    fewest_tokens: int
    length_wins: bool
    heeds_min_new_tokens: bool


def decide(
    revision: Revision,
    state: EngineState,
    request: ControlRequest[Any],
    *,
    is_cache_pinned: bool = False,
) -> Decision:
    """Return what the engine does. Its device may still fail at it, and then nothing changes.

    Args:
        is_cache_pinned: A request that runs, or is frozen, has filled a page of the cache.
    """
    if not revision.supports(type(request)):
        return Decision(state, f"{revision.name} does not support {request.tag()}")
    case = Case(revision, state, request, is_cache_pinned)
    for refusal in revision.refusals.get(type(request), ()):
        if (reason := refusal(case)) is not None:
            return Decision(state, reason)
    return transition(revision, state, request)


def transition(revision: Revision, state: EngineState, request: object) -> Decision:
    """Return what follows from a request that the engine has accepted."""
    match request:
        case control.PauseSchedulerReqInput(mode="keep"):
            return Decision(replace(state, mode=Mode.FROZEN))
        case control.PauseSchedulerReqInput(mode=mode):
            return Decision(replace(state, mode=Mode.CLOSED, drain=request), aborts=mode == "abort")
        case control.ResumeSchedulerReqInput():
            opened = replace(state, mode=Mode.OPEN, drain=None)
            return Decision(opened, cancels=state.drain is not None)
        case control.ReleaseMemoryOccupationReqInput():
            return Decision(replace(state, mode=Mode.CLOSED, drain=request))
        case control.ResumeMemoryOccupationReqInput():
            return Decision(_woken(revision, state, regions_of(request, state)))
        case control.InitWeightsUpdateGroupReqInput(group_name=name):
            return Decision(replace(state, groups=state.groups | {name}))
        case control.DestroyWeightsUpdateGroupReqInput(group_name=name):
            return Decision(replace(state, groups=state.groups - {name}))
        case control.ProfileReq():
            return Decision(replace(state, is_profiling=_starts_profile(request)))
    if isinstance(request, WeightLoad) and (version := version_of(request)) is not None:
        return Decision(replace(state, weight_version=version))
    return Decision(state)


def drained(revision: Revision, state: EngineState) -> EngineState:
    """Return the state once no request runs, when the drain is answered with success."""
    if not isinstance(state.drain, Release):
        return replace(state, drain=None)
    released = state.released | regions_of(state.drain, state)
    is_asleep = bool(released) or revision.any_wake_resumes
    return replace(state, mode=Mode.FROZEN, drain=None, released=released, is_asleep=is_asleep)


def answer_to_query(state: EngineState, request: object) -> ControlOutput | None:
    """Return the reply to a question about the state, or None for any other request."""
    if isinstance(request, control.IsSchedulerPausedReqInput):
        return control.IsSchedulerPausedReqOutput(is_paused=state.mode is not Mode.OPEN)
    if isinstance(request, control.IsSleepingReqInput):
        return control.IsSleepingReqOutput(is_sleeping=bool(state.released))
    return None


def regions_of(request: Release | Wake, state: EngineState) -> frozenset[str]:
    if request.tags is not None:
        return frozenset(request.tags)
    return USUAL_REGIONS if isinstance(request, Release) else state.released


def version_of(load: WeightLoad) -> str | None:
    """Return the label of the weights after this load, or None if it keeps the old one."""
    is_unnamed = load.weight_version is None and load.flush_cache
    if is_unnamed and isinstance(load, control.UpdateWeightsFromMooncakeReqInput):
        return str(load.version)
    return load.weight_version


def drains(request: object) -> bool:
    """Return whether a call is answered only once no request runs."""
    return isinstance(request, Stopper) and getattr(request, "mode", None) != "keep"


def flushes(request: object) -> bool:
    return isinstance(request, control.FlushCacheReqInput) or (
        isinstance(request, WeightLoad) and request.flush_cache
    )


def _woken(revision: Revision, state: EngineState, regions: frozenset[str]) -> EngineState:
    if not regions and (state.drain is not None or not revision.any_wake_resumes):
        return state
    if state.released - regions:
        return replace(state, released=state.released - regions)
    return replace(state, mode=Mode.OPEN, released=frozenset(), is_asleep=False)


def _starts_profile(request: control.ProfileReq) -> bool:
    return request.type == control.ProfileReqType.START_PROFILE


# The reasons to refuse. Each returns its sentence if it applies.


def _draining(case: Case) -> str | None:
    return "another pause or release is still draining" if case.state.drain else None


def _asleep(case: Case) -> str | None:
    return "memory is released: resume that first" if case.state.is_asleep else None


def _kept(case: Case) -> str | None:
    is_kept = case.state.mode is Mode.FROZEN and not case.state.is_asleep
    return "a keep pause has frozen the scheduler: resume it first" if is_kept else None


def _unknown_region(case: Case) -> str | None:
    unknown = tuple(sorted(regions_of(case.request, case.state) - case.revision.regions))
    known = sorted(case.revision.regions)
    return f"unknown regions: {quoted(unknown)}; there are {known}" if unknown else None


def _released_already(case: Case) -> str | None:
    twice = regions_of(case.request, case.state) & case.state.released
    return f"released already: {sorted(twice)}" if twice else None


def _awake_already(case: Case) -> str | None:
    awake = regions_of(case.request, case.state) - case.state.released
    return f"not released: {sorted(awake)}" if awake else None


def _weights_released(case: Case) -> str | None:
    # A load needs no KV cache, so trainers wake the weights, load, and then wake the rest.
    needed = case.state.released - {"kv_cache"}
    return f"memory is released: resume {sorted(needed)} first" if needed else None


def _cache_pinned(case: Case) -> str | None:
    return CACHE_IS_PINNED if case.is_cache_pinned and flushes(case.request) else None


def _bad_tensors(case: Case) -> str | None:
    return objection_to_operation(case.request)


def _no_group(case: Case) -> str | None:
    name = case.request.group_name
    return None if name in case.state.groups else f"the group {quoted(name)} was never made"


def _profiler_is_so(case: Case) -> str | None:
    if _starts_profile(case.request) != case.state.is_profiling:
        return None
    return "a profile is running already" if case.state.is_profiling else "no profile is running"


# A release is finished, so it lists what it has. The current revision has whatever is declared.
_RELEASE_OPERATIONS = frozenset(
    [
        *get_args(Switch),
        *(control.IsSchedulerPausedReqInput, control.IsSleepingReqInput),
        *(control.InitWeightsUpdateGroupReqInput, control.DestroyWeightsUpdateGroupReqInput),
        *(control.UpdateWeightsFromDistributedReqInput, control.UpdateWeightsFromMooncakeReqInput),
        *(control.FlushCacheReqInput, control.RebalanceExpertsReqInput),
        *(control.GetInternalStateReq, control.ProfileReq),
    ]
)
_NEVER_IMPLEMENTED = (control.UpdateWeightsFromTensorReqInput, control.SetInternalStateReq)

# Proven against the released scheduler, by tests/peers/test_rulebook.py.
RELEASE = Revision(
    name="release-0.1.1",
    regions=USUAL_REGIONS,
    refusals={
        Pause: (_draining,),
        Resume: (_asleep,),
        Release: (_unknown_region, _released_already, _draining),
        Wake: (_unknown_region, _awake_already),
        control.FlushCacheReqInput: (_cache_pinned,),
        control.UpdateWeightsFromDistributedReqInput: (_cache_pinned, _no_group, _bad_tensors),
        control.UpdateWeightsFromMooncakeReqInput: (_cache_pinned,),
        control.ProfileReq: (_profiler_is_so,),
    },
    supports=_RELEASE_OPERATIONS.__contains__,
    takes_gateway_control=False,
    takes_gateway_stop_strings=True,
    takes_sessions=False,
    any_wake_resumes=True,
    ends_held_at_once=False,
    early_abort_seconds=300,
    reserved_positions=RESERVED_POSITIONS,
    fewest_tokens=1,
    length_wins=True,
    heeds_min_new_tokens=False,
)

# Read from the source of the engine's Rust crates, and never run.
REVISION_1 = Revision(
    name="revision-1",
    regions=USUAL_REGIONS | {"nccl"},
    refusals={
        **RELEASE.refusals,
        Pause: (_asleep, _draining),
        Release: (_unknown_region, _released_already, _draining, _kept),
        control.UpdateWeightsFromDistributedReqInput: (
            *(_weights_released, _cache_pinned),
            *(_no_group, _bad_tensors),
        ),
        control.UpdateWeightsFromMooncakeReqInput: (_weights_released, _cache_pinned),
        control.UpdateWeightFromDiskReqInput: (_weights_released, _cache_pinned),
        control.UpdateWeightsFromTensorReqInput: (_weights_released, _cache_pinned),
    },
    supports=lambda operation: operation not in _NEVER_IMPLEMENTED,
    takes_gateway_control=True,
    takes_gateway_stop_strings=False,
    takes_sessions=True,
    any_wake_resumes=False,
    ends_held_at_once=True,
    early_abort_seconds=0,
    reserved_positions=0,
    fewest_tokens=0,
    length_wins=False,
    heeds_min_new_tokens=True,
)

REVISIONS = {revision.name: revision for revision in (RELEASE, REVISION_1)}
