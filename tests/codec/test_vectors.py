import json

import pytest

import ts_wire
from tests.support import CAPTURES, VECTORS, from_hex, json_lines
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.messages.catalog import STRUCTS

pytestmark = pytest.mark.usefixtures("backend")


def test_the_vectors_cover_every_struct():
    assert len(VECTORS) == 231
    assert {vector["type"] for vector in VECTORS} == set(STRUCTS)
    assert len(STRUCTS) == 67


@pytest.mark.parametrize("name", STRUCTS)
def test_vectors_decode_to_their_values_and_encode_to_their_bytes(name):
    cls = getattr(ts_wire, name)
    for vector in (vector for vector in VECTORS if vector["type"] == name):
        decoded = cls.decode_frames(from_hex(vector["frames"]))
        # As text, so that 1, 1.0 and True differ.
        assert json.dumps(to_json(decoded)) == json.dumps(vector["value"])
        expected = from_hex(vector.get("rewritten", vector["frames"]))
        assert decoded.encode_frames() == expected
        assert from_json(cls.__wire__.node, vector["value"]).encode_frames() == expected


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
