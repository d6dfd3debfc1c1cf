"""Well-typed requests at the edges, made from the fields' types and not from any known fault.

None names an address, a path, shared memory or a pickle, or releases the weights.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.plan import Kind, Node
from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.rules.states import USUAL_REGIONS

NO_SUCH_GROUP = "ts_wire_check_no_such_group"
# An engine might connect to, map or unpickle what these hold.
_FORBIDDEN_FIELDS = ("bootstrap_host", "custom_logit_processor", "multimodal_inputs")
_LONGER_THAN_MOST_MODELS = 300_000
_EDGES: dict[Kind, list[Any]] = {
    Kind.NIL: [None],
    Kind.BOOL: [False, True],
    Kind.INT: [0, -1, 1, 128, 1 << 31, (1 << 64) - 1, -(1 << 63)],
    Kind.FLOAT: [0.0, -1.0, 1e-30, 1e30, math.inf, math.nan],
    Kind.STR: ["", "x", "\0é😀", "7" * 70_000],
    Kind.ANY: [None, 0.5],
}
_PLAIN_OPERATIONS = (
    control.FlushCacheReqInput,
    control.PauseSchedulerReqInput,
    control.ResumeSchedulerReqInput,
    control.ResumeMemoryOccupationReqInput,
    control.IsSchedulerPausedReqInput,
    control.IsSleepingReqInput,
    control.GetInternalStateReq,
)


class Twist(NamedTuple):
    """One odd value for one field of a job, or of its sampling parameters."""

    field: str
    value: Any

    @property
    def label(self) -> str:
        return f"{self.field}={_shown(self.value)}"

    def applied_to(self, job: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
        if hasattr(job, self.field):
            return dataclasses.replace(job, **{self.field: self.value})
        params = dataclasses.replace(job.sampling_params, **{self.field: self.value})
        return dataclasses.replace(job, sampling_params=params)


def twists(max_model_len: int) -> list[list[Twist]]:
    """Return the twists of each field. A limit of 0 is an unknown one."""
    found = [
        [Twist(field.attribute, value) for value in _edges_of(field.node)]
        for cls in (TokenizedGenerateReqInput, SamplingParams)
        for field in struct_of(cls.__wire__).fields
        if field.name not in (*_FORBIDDEN_FIELDS, "sampling_params")
    ]
    lengths = [max_model_len + more for more in (-1, 0, 1)]
    if not max_model_len:
        lengths = [_LONGER_THAN_MOST_MODELS]
    prompts = [Twist("input_ids", [5] * length) for length in lengths]
    # The prompt matters more than any other field, so it gets more turns.
    found += [prompts, next(each for each in found if each[0].field == "input_ids")] * 3
    return [each for each in found if each]


def odd_operations() -> list[tuple[str, ControlRequest[Any]]]:
    """Return labelled operations that an engine should refuse, or take as doing nothing."""
    regions: list[list[str]] = [[], [""], ["kv_cache", "kv_cache"], ["kv_cache", "x"]]
    loads = [(["a"], ["float32"], [[1]]), (["a", "b"], ["x"], [[-1]]), ([], [], [])]
    found: list[ControlRequest[Any]] = [
        *(control.ReleaseMemoryOccupationReqInput(tags=tags) for tags in regions),
        *(control.ResumeMemoryOccupationReqInput(tags=tags) for tags in [*regions, ["weights"]]),
        control.SetInternalStateReq(server_args={}),
        control.FlushCacheReqInput(rid=["a", "b"], http_worker_ipc=""),
    ]
    found += [
        control.UpdateWeightsFromDistributedReqInput(
            names=n, dtype_names=d, shapes=s, group_name=NO_SUCH_GROUP, weight_version=None
        )
        for n, d, s in loads
    ]
    return [(f"an odd {each.tag()}", each) for each in found]


def is_harmless(request: object) -> bool:
    """Return whether the fuzzer may send what damage has turned a message into."""
    if isinstance(request, TokenizedGenerateReqInput):
        return all(getattr(request, name) is None for name in _FORBIDDEN_FIELDS)
    if isinstance(request, control.ReleaseMemoryOccupationReqInput):
        return request.tags is not None and not (USUAL_REGIONS - {"kv_cache"}) & {*request.tags}
    return not isinstance(request, ControlRequest) or isinstance(request, _PLAIN_OPERATIONS)


def _edges_of(node: Node) -> Iterator[Any]:
    match node.kind:
        case Kind.UNION:
            for member in node.items:
                yield from _edges_of(member)
        case Kind.LIST:
            yield []
            yield from ([item] for item in _edges_of(node.items[0]))
        case Kind.DICT:
            yield {}
            yield from ({key: 1.0} for key in ("", "x", "-1", "5", str(1 << 40)))
        case Kind.STRUCT:
            struct = struct_of(node.declarations[0])
            for field in struct.fields:
                yield from (
                    struct.cls(**{field.attribute: v}) for v in [*_edges_of(field.node)][:2]
                )
        case kind:
            yield from _EDGES.get(kind, ())


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{len(value):,} items]" if len(value) > 1 else f"[{''.join(map(_shown, value))}]"
    if isinstance(value, str) and len(value) > 8:
        return f"{len(value):,} characters"
    return repr(value)
