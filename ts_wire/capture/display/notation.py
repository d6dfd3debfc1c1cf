"""Messages as the JSON objects that `inspect --json` prints and `encode` reads."""

from typing import Any

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.dialects.decoding import PICKLE, UNREADABLE, Catalog, payload_frames
from ts_wire.codec import backends, faults, json_form, payloads
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.errors import EncodeError
from ts_wire.frames import ABORT_RIDS, ENGINE_CORE_DEAD, Abort, EngineDead
from ts_wire.text import quoted

_OWN_FIELDS = {"Abort": ["rids"], "EngineDead": []}


def value_to_json(value: object) -> dict[str, Any]:
    if isinstance(value, Abort):
        return {"_tag": "Abort", "rids": value.rids}
    if isinstance(value, EngineDead):
        return {"_tag": "EngineDead"}
    data: dict[str, Any] = json_form.to_json(value)
    return data


def entry_to_json(entry: Entry) -> dict[str, Any]:
    message = entry.message
    has_type_byte = payload_frames(message.frames) is not message.frames
    if entry.error is None:
        data = value_to_json(entry.value)
        notes = {"_type_byte": message.frames[0][0] if has_type_byte else None}
    else:
        data = {} if entry.tag in (PICKLE, UNREADABLE) else {"_tag": entry.tag}
        data |= {"_error": str(entry.error), "_raw": [frame.hex() for frame in message.frames]}
        notes = {"_offset": entry.error.offset}
    context = {
        "_index": entry.index if message.socket else None,
        "_time": message.time,
        "_socket": message.socket,
        "_sender": message.sender,
        "_engine": entry.engine if message.socket else message.engine,
        "_peer": message.peer,
        "_reply_to": entry.reply_to,
        "_latency": None if entry.latency is None else round(entry.latency, 6),
    }
    return data | {key: value for key, value in (notes | context).items() if value is not None}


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
    type_byte = data.get("_type_byte")
    if type_byte is None or inline:
        return frames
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
    cls = catalog.find(tag)
    if cls is None:
        nearest = faults.nearest(tag, [*catalog.classes, *_OWN_FIELDS])
        raise EncodeError(f"unknown tag {quoted(tag)}{nearest}")
    node = cls.__wire__.node
    value = json_form.from_json(node, data | {"_tag": cls.tag()})
    if not inline:
        return list(map(bytes, payloads.encode_frames(backend, node, value, DEFAULT_LIMITS)))
    if data.get("_frames"):
        raise faults.placed(EncodeError, [tag], "its _frames cannot be inlined: use --frames")
    return [backend.encode(node, value, None, DEFAULT_LIMITS)]
