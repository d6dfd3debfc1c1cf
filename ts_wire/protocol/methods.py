"""The gateway's method names, and the typed requests that they stand for."""

from collections.abc import Mapping
from typing import Any

from ts_wire.codec import faults
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import Format
from ts_wire.errors import EncodeError
from ts_wire.messages import control
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol.errors import UnsupportedError
from ts_wire.text import quoted

METHODS: dict[str, type[ControlRequest[Any]]] = {
    "flush_cache": control.FlushCacheReqInput,
    "start_profile": control.ProfileReq,
    "stop_profile": control.ProfileReq,
    "pause_generation": control.PauseSchedulerReqInput,
    "continue_generation": control.ResumeSchedulerReqInput,
    "is_paused": control.IsSchedulerPausedReqInput,
    "init_weights_update_group": control.InitWeightsUpdateGroupReqInput,
    "destroy_weights_update_group": control.DestroyWeightsUpdateGroupReqInput,
    "update_weights_from_distributed": control.UpdateWeightsFromDistributedReqInput,
    "update_weights_from_disk": control.UpdateWeightFromDiskReqInput,
    "update_weights_from_tensor": control.UpdateWeightsFromTensorReqInput,
    "update_weights_from_mooncake": control.UpdateWeightsFromMooncakeReqInput,
    "release_memory_occupation": control.ReleaseMemoryOccupationReqInput,
    "resume_memory_occupation": control.ResumeMemoryOccupationReqInput,
    "is_sleeping": control.IsSleepingReqInput,
    "rebalance_experts": control.RebalanceExpertsReqInput,
    "get_internal_state": control.GetInternalStateReq,
    "set_internal_state": control.SetInternalStateReq,
}
_NAMED = METHODS | {cls.tag(): cls for cls in METHODS.values()}
_IMPLIED = {
    "start_profile": {"type": control.ProfileReqType.START_PROFILE},
    "stop_profile": {"type": control.ProfileReqType.STOP_PROFILE},
}
ALIASES = {"dtypes": "dtype_names"}


def operation_named(name: str) -> type[ControlRequest[Any]]:
    """Return the request class for a method name or a tag.

    Raises:
        UnsupportedError: There is none.
    """
    if name not in _NAMED:
        raise UnsupportedError(f"unknown operation {quoted(name)}{faults.nearest(name, _NAMED)}")
    return _NAMED[name]


def is_named(request: object, name: str) -> bool:
    """Return whether the request is the operation with this method name or tag."""
    return isinstance(request, operation_named(name)) and all(
        getattr(request, key) == value for key, value in _IMPLIED.get(name, {}).items()
    )


def request_of(call: ControlCall) -> ControlRequest[Any]:
    """Return the typed request that a call stands for.

    Raises:
        UnsupportedError: The method is unknown.
        EncodeError: The arguments do not fit it.
    """
    cls = operation_named(call.method)
    match call.args:
        case [] | [None]:
            return request_named(call.method, {})
        case [int() | float()] if cls is control.FlushCacheReqInput:
            # The gateway's own patience, for which the request has no field.
            return control.FlushCacheReqInput()
        case [dict(body)]:
            return request_named(call.method, body)
    raise faults.placed(EncodeError, [cls.tag()], "args must be empty, or one map of fields")


def request_named(name: str, body: Mapping[Any, Any]) -> ControlRequest[Any]:
    """Build a request from an HTTP body. Keys that name no field are left out, as by the engine."""
    cls = operation_named(name)
    given = {ALIASES[key]: body[key] for key in ALIASES if key in body}
    given |= {**body, **_IMPLIED.get(name, {})}
    values = {}
    for field in struct_of(cls.__wire__).fields:
        value = given.get(field.name)
        if value is not None or (field.required and Format.NIL in field.node.by_format):
            values[field.name] = value
        elif field.required and field.name == "flush_cache":
            # Where the field has a default it is this one, and it is the safe one.
            values[field.name] = True
        elif field.required:
            reason = f"a required field is missing: expected {field.node.name}"
            raise faults.placed(EncodeError, [cls.tag(), field.name], reason)
    request: ControlRequest[Any] = cls.decode(cls(**values).encode())
    return request
