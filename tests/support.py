"""Test data, and small helpers that several test modules use."""

import json
from pathlib import Path

import msgpack

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.json_form import to_json
from ts_wire.codec.structs import default_of
from ts_wire.messages.catalog import STRUCTS

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
CAPTURES = DATA / "captures"


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def from_hex(frames):
    return [bytes.fromhex(frame) for frame in frames]


def _append_defaults(value, sent):
    """Give a vector's value, and its plain msgpack form, the fields that were appended since."""
    if isinstance(value, list):
        for item, sent_item in zip(value, sent, strict=True):
            _append_defaults(item, sent_item)
    elif isinstance(value, dict) and "_tag" in value:
        struct = struct_of(STRUCTS[value["_tag"]].__wire__)
        for position, field in enumerate(struct.fields, 1 if struct.layout == "tagged" else 0):
            if field.name in value:
                is_map = struct.layout == "map"
                _append_defaults(value[field.name], sent[field.name if is_map else position])
                continue
            value[field.name] = to_json(default_of(field))
            if struct.layout == "map":
                sent[field.name] = default_of(field)
            else:
                sent.append(default_of(field))


def _up_to_date(vector):
    """A vector stays as its writer wrote it. What we write now is that and the new defaults."""
    payload, *tensors = vector.get("rewritten", vector["frames"])
    sent = msgpack.unpackb(bytes.fromhex(payload), strict_map_key=False)
    before = msgpack.packb(sent)
    _append_defaults(vector["value"], sent)
    if msgpack.packb(sent) != before:
        vector["rewritten"] = [msgpack.packb(sent).hex(), *tensors]
    return vector


VECTORS = [
    _up_to_date(line) for path in sorted(DATA.glob("vectors/*.jsonl")) for line in json_lines(path)
]
