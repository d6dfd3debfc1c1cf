"""Messages as the JSON objects that `inspect --json` prints."""

import math
from collections.abc import Sequence
from typing import Any

from ts_wire.capture.dialects.decoding import PICKLE, UNREADABLE
from ts_wire.capture.dialects.fields import fields_of
from ts_wire.capture.dialects.shapes import envelope_of, payload_frames
from ts_wire.capture.dialects.signals import Signal
from ts_wire.capture.frontends.entry import Entry
from ts_wire.codec import json_form
from ts_wire.frames import Abort, EngineDead
from ts_wire.tensor.handle import TensorHandle
from ts_wire.wire import Wire
from ts_wire.wording import size_text

_MOST_REPEATS, _SMALL = 4, 1 << 24


def value_to_json(value: object) -> dict[str, Any]:
    if isinstance(value, Abort):
        return {"_tag": "Abort", "rids": value.rids}
    if isinstance(value, EngineDead):
        return {"_tag": "EngineDead"}
    if isinstance(value, Signal):
        return {"_tag": type(value).__name__}
    data: dict[str, Any] = json_form.to_json(value)
    return data


def entry_to_json(entry: Entry) -> dict[str, Any]:
    message = entry.message
    error = str(entry.error) if entry.error else _objection_to_size(entry)
    if error is None:
        data, notes = value_to_json(entry.value), _envelope(message.frames)
        if not _is_spelled_by_fields(entry):
            notes["_raw"] = [frame.hex() for frame in message.frames]
    else:
        data = {} if entry.tag in (PICKLE, UNREADABLE) else {"_tag": entry.tag}
        data |= {"_error": error, "_raw": [frame.hex() for frame in message.frames]}
        notes = {"_offset": entry.error.offset if entry.error else None}
    is_further = entry.frontend is not None and entry.frontend > 1
    context = {
        "_dialect": entry.dialect if entry._dialect and entry._dialect.IS_NAMED_IN_JSON else None,
        "_index": entry.index if message.socket else None,
        "_time": _finite(message.time),
        "_socket": message.socket,
        "_sender": message.sender,
        "_engine": entry.engine if message.socket else message.engine,
        "_peer": message.peer,
        "_frontend": entry.frontend if is_further else None,
        "_address": message.address if is_further else None,
        "_texts": entry.texts or None,
        "_reply_to": entry.reply_to,
        "_latency": _finite(entry.latency and round(entry.latency, 6)),
    }
    return data | {key: value for key, value in (notes | context).items() if value is not None}


def _finite(seconds: float | None) -> float | None:
    return seconds if seconds is not None and math.isfinite(seconds) else None


def _is_spelled_by_fields(entry: Entry) -> bool:
    """`encode` cannot rebuild a signal, or what an outline or a recording's schema has read."""
    if entry._dialect is None or not isinstance(entry.value, Wire):
        return not isinstance(entry.value, Signal)
    return entry._dialect.is_known_by_tag(entry.value)


def _envelope(frames: Sequence[bytes]) -> dict[str, Any]:
    _, has_delimiter, type_byte, topic, sequence = envelope_of(frames)
    return {
        "_delimiter": has_delimiter or None,
        "_type_byte": type_byte and type_byte[0],
        "_topic": None if topic is None else topic.decode(errors="backslashreplace"),
        "_sequence": sequence,
    }


def _objection_to_size(entry: Entry) -> str | None:
    """Many tensors may name one frame, and JSON would spell it out for each of them."""
    frames = payload_frames(entry.message.frames)
    size = sum(map(len, frames))
    spelled = _tensor_bytes(entry.value) if len(frames) > 1 else 0
    if spelled <= max(_MOST_REPEATS * size, _SMALL):
        return None
    return (
        f"{entry.tag}: its tensors share frames, so that a message of {size_text(size)} names "
        f"{size_text(spelled)}; _raw has each frame once, and --tree shows the fields"
    )


def _tensor_bytes(value: object) -> int:
    if isinstance(value, TensorHandle):
        return value.nbytes
    if isinstance(value, Wire):
        return sum(_tensor_bytes(getattr(value, each.attribute)) for each in fields_of(type(value)))
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return sum(_tensor_bytes(item) for item in items if type(item) is not int)
    return 0
