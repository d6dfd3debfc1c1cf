"""What `inspect --json` really prints, against the JSON Schema that we publish."""

import json

import msgpack
import pytest
from jsonschema import Draft202012Validator

from tests.support import CAPTURES, DATA, ROOT, VECTORS
from ts_wire import FlushCacheReqOutput, schema
from ts_wire.cli.main import main
from ts_wire.codec.json_form import to_json
from ts_wire.schema.render.json_schema import json_schema

DOCUMENT = json.loads((ROOT / "schemas" / "inspect.schema.json").read_text("utf-8"))
VALIDATOR = Draft202012Validator(DOCUMENT)
FLUSHED = FlushCacheReqOutput(success=True)
REPLY = to_json(FLUSHED)


@pytest.fixture
def inspect(capsys):
    def inspect(*words):
        main(["inspect", "--json", *map(str, words)])
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert lines
        return lines

    return inspect


def test_it_is_a_json_schema():
    Draft202012Validator.check_schema(DOCUMENT)


@pytest.mark.parametrize("name", ["gateway.pcap", "rl_calls.jsonl", "stuck_weight_update.pcap"])
def test_captures(inspect, name):
    for line in inspect(CAPTURES / name):
        VALIDATOR.validate(line)
        assert {key for key in line if key.startswith("_")} <= {"_tag", *DOCUMENT["properties"]}


def test_a_vector_of_every_type():
    for vector in {vector["type"]: vector for vector in VECTORS}.values():
        VALIDATOR.validate(vector["value"])


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ([*msgpack.unpackb(FLUSHED.encode()), {1: msgpack.ExtType(9, b"x")}], "_unknown"),
        (["FlushCacheReqOutput", None, None, 1], "_error"),
        (["Novel", 1], "_error"),
    ],
)
def test_unusual_messages(inspect, message, key):
    (line,) = inspect(msgpack.packb(message).hex())
    assert key in line
    VALIDATOR.validate(line)


@pytest.mark.parametrize(
    "change", [{"success": 1}, {"rid": [1]}, {"_tag": "Novel"}, {"extra": 1}, {"_time": "noon"}]
)
def test_wrong_lines_are_invalid(change):
    assert VALIDATOR.is_valid(REPLY)
    assert not VALIDATOR.is_valid(REPLY | change)


def test_another_description_has_its_own(inspect):
    path = DATA / "schemas" / "version-1.json"
    (line,) = inspect("--schema", path, msgpack.packb(["pong", "idle"]).hex())
    Draft202012Validator(json.loads(json_schema(schema.load(path)))).validate(line)
    assert not VALIDATOR.is_valid(line)
