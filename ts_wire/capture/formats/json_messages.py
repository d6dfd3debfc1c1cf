"""Turns an object that `inspect --json` prints back into a message's frames."""

from typing import Any

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.shapes import ZmqEnvelope, payload_frames
from ts_wire.codec import backends, faults, json_form, payloads
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.errors import EncodeError
from ts_wire.frames import ABORT_RIDS, ENGINE_CORE_DEAD
from ts_wire.text import quoted

_OWN_FIELDS = {"Abort": ["rids"], "EngineDead": []}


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
    return frames if inline else [*_envelope_in(data).frames(), *frames]


def _envelope_in(data: dict[str, Any]) -> ZmqEnvelope:
    type_byte, sequence, topic = data.get("_type_byte"), data.get("_sequence"), data.get("_topic")
    if sequence is not None and (type(sequence) is not int or not 0 <= sequence < 1 << 64):
        raise EncodeError(f"_sequence is a number of 8 bytes, not {quoted(sequence)}")
    if type_byte is not None and (type(type_byte) is not int or not 0 <= type_byte <= 255):
        raise EncodeError(f"_type_byte is 0 to 255, not {quoted(type_byte)}")
    has_topic = topic is not None or sequence is not None
    return ZmqEnvelope(
        has_delimiter=data.get("_delimiter") is True,
        type_byte=None if type_byte is None or has_topic else bytes([type_byte]),
        topic=str(topic or "").encode(errors="replace") if has_topic else None,
        sequence=sequence,
    )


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
