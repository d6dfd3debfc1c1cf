"""Where two decoded values differ, field by field."""

from collections.abc import Iterator
from dataclasses import MISSING
from typing import Any, NamedTuple

from ts_wire.capture.dialects.fields import fields_of
from ts_wire.codec.faults import Key
from ts_wire.codec.values import FrameRef, UnknownFields
from ts_wire.frames import Abort
from ts_wire.tensor.handle import TensorHandle
from ts_wire.wire import Wire

Path = tuple[str | int | Key, ...]


class Difference(NamedTuple):
    """A side that lacks the field or item is MISSING."""

    path: Path
    first: Any
    second: Any


def differences(first: Any, second: Any, path: Path) -> Iterator[Difference]:
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        yield from _item_differences(first, second, path)
        return
    ours, theirs = _parts(first), _parts(second)
    if ours is None or theirs is None:
        if not _same_scalar(first, second):
            yield Difference(path, first, second)
        return
    for step in ours | theirs:
        yield from differences(ours.get(step, MISSING), theirs.get(step, MISSING), (*path, step))


def _parts(value: Any) -> dict[str | int | Key, Any] | None:
    if isinstance(value, dict):
        return {Key(key): item for key, item in value.items()}
    if isinstance(value, TensorHandle):
        return {"dtype": value.dtype, "shape": value.shape, "data": bytes(value.data)}
    if isinstance(value, Abort):
        return {"_tag": "Abort", "rids": value.rids}
    if not isinstance(value, Wire):
        return None
    declared, unknown = fields_of(type(value)), value.unknown_fields or UnknownFields()
    first_unknown = len(declared) + (value.__wire__.layout == "tagged")
    parts: dict[str | int | Key, Any] = {"_tag": value.tag()}
    parts.update((field.name, getattr(value, field.attribute)) for field in declared)
    parts.update(enumerate(unknown.trailing, first_unknown))
    parts.update((Key(key), item) for key, item in unknown.named.items())
    parts.update((f"_frames[{int(frame)}]", bytes(frame.data)) for frame in unknown.frames)
    return parts


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    ours, theirs = _parts(first), _parts(second)
    if ours is None or theirs is None:
        return _same_scalar(first, second)
    return ours.keys() == theirs.keys() and all(_same(ours[step], theirs[step]) for step in ours)


def _same_scalar(first: Any, second: Any) -> bool:
    """Unlike ==, this tells 1 from true and 0.0 from -0.0, and takes NaN for itself."""
    if type(first) is not type(second):
        return False
    if isinstance(first, FrameRef):
        return (int(first), first.data) == (int(second), second.data)
    return repr(first) == repr(second) if isinstance(first, float) else bool(first == second)


def _item_differences(first: Any, second: Any, path: Path) -> Iterator[Difference]:
    """Lists of unequal length are matched from both ends, so that an insertion is one line."""
    shorter, start, tail = min(len(first), len(second)), 0, 0

    if len(first) != len(second):
        while start < shorter and _same(first[start], second[start]):
            start += 1
        while tail < shorter - start and _same(first[-1 - tail], second[-1 - tail]):
            tail += 1
    for index in range(start, max(len(first), len(second)) - tail):
        ours, theirs = (s[index] if index < len(s) - tail else MISSING for s in (first, second))
        yield from differences(ours, theirs, (*path, index))
