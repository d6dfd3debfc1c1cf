"""Messages as the JSON objects that `inspect --json` prints and `encode` reads."""

from collections.abc import Sequence
from typing import Any

from ts_wire.capture.dialects.decoding import PICKLE, UNREADABLE, Catalog
from ts_wire.capture.dialects.fields import fields_of
from ts_wire.capture.dialects.shapes import payload_frames, sequence_of, type_byte_of
from ts_wire.capture.dialects.tokenspeed import TokenSpeed
from ts_wire.capture.frontends.entry import Entry
from ts_wire.codec import backends, faults, json_form, payloads
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.errors import EncodeError
from ts_wire.frames import ABORT_RIDS, ENGINE_CORE_DEAD, Abort, EngineDead
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import quoted
from ts_wire.wire import Wire
from ts_wire.wording import size_text

_OWN_FIELDS = {"Abort": ["rids"], "EngineDead": []}
_MOST_REPEATS, _SMALL = 4, 1 << 24


def value_to_json(value: object) -> dict[str, Any]:
    if isinstance(value, Abort):
        return {"_tag": "Abort", "rids": value.rids}
    if isinstance(value, EngineDead):
        return {"_tag": "EngineDead"}
    data: dict[str, Any] = json_form.to_json(value)
    return data


def entry_to_json(entry: Entry) -> dict[str, Any]:
    message = entry.message
    error = str(entry.error) if entry.error else _objection_to_size(entry)
    if error is None:
        data, notes = value_to_json(entry.value), _envelope(message.frames)
    else:
        data = {} if entry.tag in (PICKLE, UNREADABLE) else {"_tag": entry.tag}
        data |= {"_error": error, "_raw": [frame.hex() for frame in message.frames]}
        notes = {"_offset": entry.error.offset if entry.error else None}
    is_further = entry.frontend is not None and entry.frontend > 1
    context = {
        "_dialect": None if entry.dialect == TokenSpeed.name else entry.dialect,
        "_index": entry.index if message.socket else None,
        "_time": message.time,
        "_socket": message.socket,
        "_sender": message.sender,
        "_engine": entry.engine if message.socket else message.engine,
        "_peer": message.peer,
        "_frontend": entry.frontend if is_further else None,
        "_address": message.address if is_further else None,
        "_texts": entry.texts or None,
        "_reply_to": entry.reply_to,
        "_latency": None if entry.latency is None else round(entry.latency, 6),
    }
    return data | {key: value for key, value in (notes | context).items() if value is not None}


def _envelope(frames: Sequence[bytes]) -> dict[str, Any]:
    """Return the frames that come before the payload."""
    if (sequence := sequence_of(frames)) is not None:
        return {"_topic": frames[0].decode(errors="backslashreplace"), "_sequence": sequence}
    type_byte = type_byte_of(frames)
    return {} if type_byte is None else {"_type_byte": type_byte[0]}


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


def frames_from_json(
    data: object, catalog: Catalog, type_name: str | None = None, inline: bool = False
) -> list[bytes]:
    """Return a message's frames. With `inline`, that is the payload alone, tensors included.

    Raises:
        EncodeError: The object does not spell a message.
    """
    if not isinstance(data, dict):
        raise EncodeError(f"expected a JSON object, got {type(data).__name__}")
    if "_raw" in data:
        frames = frames_from_hex(data["_raw"], "_raw")
        if inline and len(payload_frames(frames)) > 1:
            raise EncodeError("_raw has several frames, which cannot be inlined: use --frames")
        return frames[-1:] if inline else frames
    frames = _encoded(data, data.get("_tag", type_name), catalog, inline)
    type_byte, sequence, topic = data.get("_type_byte"), data.get("_sequence"), data.get("_topic")
    if inline or (type_byte is None and sequence is None):
        return frames
    if sequence is not None:
        if type(sequence) is not int or not 0 <= sequence < 1 << 64:
            raise EncodeError(f"_sequence is a number of 8 bytes, not {quoted(sequence)}")
        return [str(topic or "").encode(errors="replace"), sequence.to_bytes(8, "big"), *frames]
    if type(type_byte) is not int or not 0 <= type_byte <= 3:
        raise EncodeError(f"_type_byte is 0 to 3, not {quoted(type_byte)}")
    return [bytes([type_byte]), *frames]


def frames_from_hex(given: object, key: str) -> list[bytes]:
    if not isinstance(given, list) or not given or not all(type(each) is str for each in given):
        raise EncodeError(f"{key} takes a list of hex strings, one at least")
    try:
        return [bytes.fromhex(each.removeprefix("0x")) for each in given]
    except ValueError as error:
        raise EncodeError(f"{key} is not hex: {error}") from None


def _encoded(data: dict[str, Any], tag: object, catalog: Catalog, inline: bool) -> list[bytes]:
    if not isinstance(tag, str):
        raise EncodeError("the object needs a '_tag' string that names its type, or --type")
    backend = backends.active
    if tag in _OWN_FIELDS:
        for name in data:
            if name not in _OWN_FIELDS[tag] and not name.startswith("_"):
                raise faults.placed(EncodeError, [tag], f"unknown field {quoted(name)}")
        if tag == "EngineDead":
            return [ENGINE_CORE_DEAD]
        return [backend.encode(ABORT_RIDS, data.get("rids"), None, DEFAULT_LIMITS)]
    cls = catalog.find(tag, data.get("_dialect"))
    if cls is None:
        raise EncodeError(f"unknown tag {quoted(tag)}{catalog.hint_for(tag)}")
    node = cls.__wire__.node
    value = json_form.from_json(node, data | {"_tag": cls.tag()})
    if not inline:
        return list(map(bytes, payloads.encode_frames(backend, node, value, DEFAULT_LIMITS)))
    if data.get("_frames"):
        raise faults.placed(EncodeError, [tag], "its _frames cannot be inlined: use --frames")
    return [backend.encode(node, value, None, DEFAULT_LIMITS)]
