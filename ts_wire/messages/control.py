"""The control operations. Each reply comes before its request, which names it.

A class says all that is particular to its operation: the fields, the names by which it is called,
how long it may take, and how its reply tells success from refusal.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, Literal, TypeAlias, final

from ts_wire.codec.annotations import UNORDERED
from ts_wire.messages.control_families import (
    LONG_TIMEOUT,
    SHORT_TIMEOUT,
    ControlOutput,
    ControlRequest,
    MemoryBound,
    Method,
)
from ts_wire.messages.conventions import Outcome


class ProfileReqType(IntEnum):
    """What a `ProfileReq` does."""

    START_PROFILE = 1
    STOP_PROFILE = 2


@final
@dataclass(slots=True, kw_only=True)
class FlushCacheReqOutput(ControlOutput):
    """Says whether the cache was emptied."""

    success: bool


@final
@dataclass(slots=True, kw_only=True)
class FlushCacheReqInput(ControlRequest[FlushCacheReqOutput]):
    """Empties the prefix cache. An engine with requests in flight may refuse."""

    __methods__ = (Method("flush_cache", takes_timeout=True),)


@final
@dataclass(slots=True, kw_only=True)
class PauseSchedulerReqOutput(ControlOutput):
    """Says that the scheduler is paused, or why it is not."""

    success: bool
    message: str = ""


@final
@dataclass(slots=True, kw_only=True)
class PauseSchedulerReqInput(ControlRequest[PauseSchedulerReqOutput]):
    """Stops generation. Requests that arrive meanwhile are held until it resumes.

    It is refused while another pause or a release drains, and (revision 1) while memory is
    released.

    Attributes:
        mode: `keep` freezes running requests and answers at once. `wait` lets them finish and
            `abort` cancels them; both answer once none is left.
    """

    __methods__ = (Method("pause_generation", defaults={"mode": "wait"}),)

    mode: Literal["abort", "wait", "keep"] = "abort"

    def default_timeout(self) -> float:
        # Waiting lasts as long as the longest generation.
        return LONG_TIMEOUT if self.mode == "wait" else SHORT_TIMEOUT


@final
@dataclass(slots=True, kw_only=True)
class ResumeSchedulerReqOutput(ControlOutput):
    """Says that the scheduler runs again, or why it does not."""

    success: bool
    message: str = ""


@final
@dataclass(slots=True, kw_only=True)
class ResumeSchedulerReqInput(ControlRequest[ResumeSchedulerReqOutput]):
    """Continues generation after a pause.

    It makes a pause or release that still drains fail, and is refused while memory is released.
    """

    __methods__ = (Method("continue_generation"),)


@final
@dataclass(slots=True, kw_only=True)
class IsSchedulerPausedReqOutput(ControlOutput):
    """Says whether the scheduler is paused. The query itself always succeeds."""

    is_paused: bool


@final
@dataclass(slots=True, kw_only=True)
class IsSchedulerPausedReqInput(ControlRequest[IsSchedulerPausedReqOutput]):
    """Asks whether the scheduler is paused."""

    __methods__ = (Method("is_paused", is_served=False),)


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightFromDiskReqOutput(ControlOutput):
    """Says whether the checkpoint was loaded, and how many requests waited for it."""

    success: bool
    message: str
    num_paused_requests: int | None = 0


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightFromDiskReqInput(ControlRequest[UpdateWeightFromDiskReqOutput], MemoryBound):
    """Loads the checkpoint at `model_path`, as the engine's host sees it. Release 0.1.1 refuses.

    Attributes:
        weight_version: The label that the engine reports for the new weights.
        flush_cache: Also drop what was cached under the old weights (revision 1).
    """

    __methods__ = (Method("update_weights_from_disk"),)

    model_path: str
    load_format: str | None = None
    weight_version: str | None = None
    flush_cache: bool = True


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromDistributedReqOutput(ControlOutput):
    """Says whether every broadcast tensor was received and loaded."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromDistributedReqInput(
    ControlRequest[UpdateWeightsFromDistributedReqOutput], MemoryBound
):
    """Receives weights that a trainer broadcasts over the group `group_name`.

    `names`, `dtype_names` and `shapes` have one entry for each tensor, in broadcast order. The
    engine answers only after the last tensor, so broadcast while waiting for the reply.
    """

    __methods__ = (
        Method(
            "update_weights_from_distributed",
            defaults={"flush_cache": False},
            spellings={"dtype_names": "dtypes"},
        ),
    )

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]
    group_name: str = "weight_update_group"
    flush_cache: bool = True
    weight_version: str | None


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromTensorReqOutput(ControlOutput):
    """Says whether the tensors were loaded."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromTensorReqInput(
    ControlRequest[UpdateWeightsFromTensorReqOutput], MemoryBound
):
    """Loads weights that travel in the message. Release 0.1.1 refuses.

    Attributes:
        serialized_named_tensors: Opaque to ts_wire, which never deserialises them.
    """

    __methods__ = (
        Method("update_weights_from_tensor", is_served=False, defaults={"flush_cache": True}),
    )

    serialized_named_tensors: list[bytes]
    load_format: str | None
    flush_cache: bool
    weight_version: str | None = None


@final
@dataclass(slots=True, kw_only=True)
class InitWeightsUpdateGroupReqOutput(ControlOutput):
    """Says whether the engine joined the group."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class InitWeightsUpdateGroupReqInput(ControlRequest[InitWeightsUpdateGroupReqOutput]):
    """Joins a trainer's process group, over which later weight updates are broadcast.

    Attributes:
        rank_offset: The group rank of the engine's first worker.
        world_size: The size of the whole group, trainer included.
    """

    __methods__ = (Method("init_weights_update_group"),)

    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str = "weight_update_group"
    backend: str = "nccl"

    def default_timeout(self) -> float:
        # The engine answers once every member has joined.
        return LONG_TIMEOUT


@final
@dataclass(slots=True, kw_only=True)
class DestroyWeightsUpdateGroupReqOutput(ControlOutput):
    """Says whether the engine left the group."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class DestroyWeightsUpdateGroupReqInput(ControlRequest[DestroyWeightsUpdateGroupReqOutput]):
    """Leaves the process group that `InitWeightsUpdateGroupReqInput` joined."""

    __methods__ = (Method("destroy_weights_update_group"),)

    group_name: str = "weight_update_group"


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromMooncakeReqOutput(ControlOutput):
    """Says whether that version was loaded."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class UpdateWeightsFromMooncakeReqInput(
    ControlRequest[UpdateWeightsFromMooncakeReqOutput], MemoryBound
):
    """Loads the weights that a trainer published to the Mooncake store as `version`."""

    __methods__ = (
        Method(
            "update_weights_from_mooncake",
            defaults={
                "flush_cache": True,
                "weight_version": lambda body: (
                    str(body["version"]) if body["flush_cache"] else None
                ),
            },
        ),
    )

    version: int
    flush_cache: bool
    weight_version: str | None


@final
@dataclass(slots=True, kw_only=True)
class RebalanceExpertsReqOutput(ControlOutput):
    """Says whether the engine took the rebalancing on."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class RebalanceExpertsReqInput(ControlRequest[RebalanceExpertsReqOutput]):
    """Redistributes a mixture-of-experts model's experts over its GPUs."""

    __methods__ = (Method("rebalance_experts"),)


@final
@dataclass(slots=True, kw_only=True)
class ReleaseMemoryOccupationReqOutput(ControlOutput):
    """Says whether the memory was freed."""

    success: bool = True
    message: str = ""


@final
@dataclass(slots=True, kw_only=True)
class ReleaseMemoryOccupationReqInput(
    ControlRequest[ReleaseMemoryOccupationReqOutput], MemoryBound
):
    """Lets running requests finish, frees GPU memory and freezes the scheduler.

    It is refused during another drain, and for a region that is unknown or released already.

    Attributes:
        tags: The regions to free, `weights` and `kv_cache`. None means both.
    """

    __methods__ = (Method("release_memory_occupation"),)

    tags: Annotated[list[str], UNORDERED] | None = None


@final
@dataclass(slots=True, kw_only=True)
class ResumeMemoryOccupationReqOutput(ControlOutput):
    """Says whether the memory is back."""

    success: bool = True
    message: str = ""


@final
@dataclass(slots=True, kw_only=True)
class ResumeMemoryOccupationReqInput(ControlRequest[ResumeMemoryOccupationReqOutput], MemoryBound):
    """Takes released GPU memory back. Scheduling resumes once no region is released.

    Attributes:
        tags: The regions to wake. None means those that are released; naming one that is awake is
            refused.
    """

    __methods__ = (Method("resume_memory_occupation"),)

    tags: Annotated[list[str], UNORDERED] | None = None


@final
@dataclass(slots=True, kw_only=True)
class IsSleepingReqOutput(ControlOutput):
    """Says whether any memory is released. The query itself always succeeds."""

    is_sleeping: bool


@final
@dataclass(slots=True, kw_only=True)
class IsSleepingReqInput(ControlRequest[IsSleepingReqOutput]):
    """Asks whether any memory is released."""

    __methods__ = (Method("is_sleeping", is_served=False),)


@final
@dataclass(slots=True, kw_only=True)
class GetInternalStateReqOutput(ControlOutput):
    """The scheduler's settings and counters. The query itself always succeeds."""

    internal_state: dict[str, Any]


@final
@dataclass(slots=True, kw_only=True)
class GetInternalStateReq(ControlRequest[GetInternalStateReqOutput]):
    """Asks for the scheduler's settings and counters."""

    __methods__ = (Method("get_internal_state", is_served=False),)


@final
@dataclass(slots=True, kw_only=True)
class SetInternalStateReqOutput(ControlOutput):
    """Says whether the arguments were changed: `updated` is the outcome."""

    updated: bool
    server_args: dict[str, Any]

    def outcome(self) -> Outcome:
        return Outcome(self.updated, "")


@final
@dataclass(slots=True, kw_only=True)
class SetInternalStateReq(ControlRequest[SetInternalStateReqOutput]):
    """Changes server arguments of a running engine. Release 0.1.1 always refuses."""

    __methods__ = (Method("set_internal_state", is_served=False),)

    server_args: dict[str, Any]


@final
@dataclass(slots=True, kw_only=True)
class ProfileReqOutput(ControlOutput):
    """Says whether the profiler started or stopped."""

    success: bool
    message: str


@final
@dataclass(slots=True, kw_only=True)
class ProfileReq(ControlRequest[ProfileReqOutput]):
    """Starts or stops the profiler.

    Attributes:
        output_dir: Where the engine's host writes the traces.
        start_step: The forward step to begin at.
        num_steps: Stop by itself after this many steps.
        activities: What to record, such as `CPU` and `GPU`.
    """

    __methods__ = (
        Method(
            "start_profile", implies={"type": ProfileReqType.START_PROFILE}, refuses_other_keys=True
        ),
        Method("stop_profile", implies={"type": ProfileReqType.STOP_PROFILE}),
    )

    type: ProfileReqType
    output_dir: str | None = None
    start_step: int | None = None
    num_steps: int | None = None
    activities: Annotated[list[str], UNORDERED] | None = None
    profile_by_stage: bool = False
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_id: str | None = None


AnyControlRequest: TypeAlias = (
    FlushCacheReqInput
    | PauseSchedulerReqInput
    | ResumeSchedulerReqInput
    | IsSchedulerPausedReqInput
    | UpdateWeightFromDiskReqInput
    | UpdateWeightsFromDistributedReqInput
    | UpdateWeightsFromTensorReqInput
    | InitWeightsUpdateGroupReqInput
    | DestroyWeightsUpdateGroupReqInput
    | UpdateWeightsFromMooncakeReqInput
    | RebalanceExpertsReqInput
    | ReleaseMemoryOccupationReqInput
    | ResumeMemoryOccupationReqInput
    | IsSleepingReqInput
    | GetInternalStateReq
    | SetInternalStateReq
    | ProfileReq
)
AnyControlOutput: TypeAlias = (
    FlushCacheReqOutput
    | PauseSchedulerReqOutput
    | ResumeSchedulerReqOutput
    | IsSchedulerPausedReqOutput
    | UpdateWeightFromDiskReqOutput
    | UpdateWeightsFromDistributedReqOutput
    | UpdateWeightsFromTensorReqOutput
    | InitWeightsUpdateGroupReqOutput
    | DestroyWeightsUpdateGroupReqOutput
    | UpdateWeightsFromMooncakeReqOutput
    | RebalanceExpertsReqOutput
    | ReleaseMemoryOccupationReqOutput
    | ResumeMemoryOccupationReqOutput
    | IsSleepingReqOutput
    | GetInternalStateReqOutput
    | SetInternalStateReqOutput
    | ProfileReqOutput
)

# The unions above are closed, so the families must be too.
ControlRequest.__wire__.is_sealed = ControlOutput.__wire__.is_sealed = True
