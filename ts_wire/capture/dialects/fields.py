"""Reads what a message means by its field names, so that a schema's classes work like ours."""

import math
from typing import Any, NamedTuple

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.plan import Field
from ts_wire.tensor.dtypes import DTYPES
from ts_wire.tensor.handle import MAX_DIMENSIONS
from ts_wire.wire import Wire

REPLY_SUFFIX = "ReqOutput"


class WeightUpdate(NamedTuple):
    names: list[Any]
    dtypes: list[Any]
    shapes: list[Any]

    def total_bytes(self) -> int | None:
        """Return None if the lists do not describe tensors."""
        if len(self.dtypes) != len(self.shapes):
            return None
        total = 0
        for name, shape in zip(self.dtypes, self.shapes, strict=True):
            dtype = DTYPES.get(name.removeprefix("torch.")) if isinstance(name, str) else None
            if dtype is None or not isinstance(shape, list) or len(shape) > MAX_DIMENSIONS:
                return None
            if not all(type(size) is int and size >= 0 for size in shape):
                return None
            total += math.prod(shape) * dtype.itemsize
        return total if total < 1 << 64 else None


def fields_of(cls: type) -> tuple[Field, ...]:
    return struct_of(cls.__wire__).fields if issubclass(cls, Wire) else ()


def list_in(value: object, name: str) -> list[Any]:
    found = getattr(value, name, None)
    return found if isinstance(found, list) else []


def is_reply(tag: str) -> bool:
    return tag.endswith(REPLY_SUFFIX) or tag == "ControlReplySlim"


def refusal_in(reply: object) -> str | None:
    """Return the reason of a reply that refuses, which may be empty; otherwise None."""
    if (
        getattr(reply, "success", True) is not False
        and getattr(reply, "updated", True) is not False
    ):
        return None
    reason = getattr(reply, "message", None)
    return reason if isinstance(reason, str) else ""


def weight_update_in(tag: str, value: object) -> WeightUpdate | None:
    """Return the three lists of a distributed weight update, sent as a request or as a call."""
    if tag == "UpdateWeightsFromDistributedReqInput":
        dtypes = list_in(value, "dtype_names") or list_in(value, "dtypes")
        return WeightUpdate(list_in(value, "names"), dtypes, list_in(value, "shapes"))
    if tag != "ControlCall" or getattr(value, "method", "") != "update_weights_from_distributed":
        return None
    body = next(iter(list_in(value, "args")), None)
    if not isinstance(body, dict):
        return None
    lists = body.get("names"), body.get("dtypes", body.get("dtype_names")), body.get("shapes")
    return WeightUpdate(*(each if isinstance(each, list) else [] for each in lists))
