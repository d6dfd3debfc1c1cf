"""The tensors that a weight update lists, whether it is sent as a request or as a call."""

import math
from typing import Any, NamedTuple

from ts_wire.capture.dialects.fields import list_in
from ts_wire.tensor.dtypes import DTYPES
from ts_wire.tensor.handle import MAX_DIMENSIONS
from ts_wire.text import counted
from ts_wire.wording import size_text

MAY_LIST_WEIGHTS = ("UpdateWeightsFromDistributedReqInput", "ControlCall")


class WeightUpdate(NamedTuple):
    names: list[Any]
    dtypes: list[Any]
    shapes: list[Any]

    def is_well_typed(self) -> bool:
        return all(isinstance(name, str) for name in self.dtypes) and all(
            isinstance(shape, list) and all(type(size) is int for size in shape)
            for shape in self.shapes
        )

    def total_bytes(self) -> int | None:
        """Return None if the lists do not describe tensors."""
        if len(self.dtypes) != len(self.shapes) or not self.is_well_typed():
            return None
        total = 0
        for name, shape in zip(self.dtypes, self.shapes, strict=True):
            dtype = DTYPES.get(name.removeprefix("torch."))
            if dtype is None or len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
                return None
            total += math.prod(shape) * dtype.itemsize
        return total if total < 1 << 64 else None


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


def weights_text(tag: str, value: Any, is_exact: bool = False) -> str:
    """Return the tensor count and total bytes of a weight update, or "" for anything else."""
    if tag == "UpdateWeightsFromTensorReqInput":
        blobs = list_in(value, "serialized_named_tensors")
        total = sum(len(blob) for blob in blobs if isinstance(blob, (bytes, str)))
        return f"{counted(len(blobs), 'serialised tensor set')}, {size_text(total)}"
    update = weight_update_in(tag, value)
    if update is None:
        return ""
    size = update.total_bytes()
    text = "size unknown" if size is None else size_text(size)
    if is_exact and size is not None and size >= 1000:
        text += f" ({size:,} bytes)"
    return f"{counted(len(update.names), 'tensor')}, {text}"
