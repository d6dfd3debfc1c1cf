import json

import msgpack
import pytest

import ts_wire
from tests.support import CAPTURES, VECTORS, from_hex, json_lines
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.messages.catalog import STRUCTS

pytestmark = pytest.mark.usefixtures("backend")


def test_the_vectors_cover_every_struct():
    assert {vector["type"] for vector in VECTORS} == set(STRUCTS)


def as_recorded(ours, recorded):
    """Leave out what `ours` has beyond `recorded`: the fields appended since a vector was made."""
    if isinstance(ours, dict) and isinstance(recorded, dict):
        return {key: as_recorded(ours[key], value) for key, value in recorded.items()}
    if type(ours) in (list, tuple) and type(recorded) is type(ours):
        return type(ours)(map(as_recorded, ours, recorded))
    return ours


def field_names(data):
    if isinstance(data, list):
        return {name for item in data for name in field_names(item)}
    if not isinstance(data, dict):
        return set()
    names = {(data["_tag"], key) for key in data} if "_tag" in data else set()
    return names | field_names(list(data.values()))


def unpacked(payload):
    return msgpack.unpackb(payload, use_list=False, strict_map_key=False)


@pytest.mark.parametrize("name", STRUCTS)
def test_vectors_decode_to_their_values_and_encode_to_their_bytes(name):
    cls = getattr(ts_wire, name)
    for vector in (vector for vector in VECTORS if vector["type"] == name):
        decoded = cls.decode_frames(from_hex(vector["frames"]))
        value, (payload, *tensors) = to_json(decoded), decoded.encode_frames()
        assert from_json(cls.__wire__.node, vector["value"]).encode_frames() == [payload, *tensors]
        expected = from_hex(vector.get("rewritten", vector["frames"]))
        if field_names(value) > field_names(vector["value"]):
            value = as_recorded(value, vector["value"])
            payload = msgpack.packb(as_recorded(unpacked(payload), unpacked(expected[0])))
        # As text, so that 1, 1.0 and True differ.
        assert json.dumps(value) == json.dumps(vector["value"])
        assert [payload, *tensors] == expected


def decode_captured(line):
    frames = from_hex(line["frames"])
    from_gateway = line["sender"] == "gateway"
    if line["socket"] == "output":
        return ts_wire.decode_output(frames)
    if line["socket"] == "input" and from_gateway:
        return ts_wire.decode_request(frames)
    if line["socket"] == "input":
        return ts_wire.EngineCoreReadyResponse.decode_frames(frames)
    cls = ts_wire.HandshakeInitMessage if from_gateway else ts_wire.ReadyMessage
    return cls.decode_frames(frames)


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*.jsonl")), ids=lambda path: path.name)
def test_captured_messages_decode_and_survive_encoding(path):
    for line in json_lines(path):
        message = decode_captured(line)
        assert getattr(message, "unknown_fields", None) is None
        if line["socket"] == "output":
            assert ts_wire.decode_output(ts_wire.encode_output(message)) == message
        elif line["socket"] == "input" and line["sender"] == "gateway":
            assert ts_wire.decode_request(ts_wire.encode_request(message)) == message
        else:
            assert type(message).decode(message.encode()) == message
