import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.schema.support import described, document, field, struct
from tests.support import DATA
from ts_wire import schema
from ts_wire.schema import limits
from ts_wire.schema.render import json_schema, listing

FIXTURE = (DATA / "schemas" / "version-1.json").read_text()


def nested_list(depth):
    return "int" if depth == 0 else {"list": nested_list(depth - 1)}


@pytest.mark.parametrize(
    ("given", "place", "reason"),
    [
        (field("a", "integer"), ".type", "unknown type 'integer'; the nearest known one is 'int'"),
        (field("a", {"list": 3}), ".type.list", "expected a type's name"),
        (field("a", {"struct": "Nope"}), ".type.struct", "unknown struct 'Nope'"),
        (field("a", {"enum": "Nope"}), ".type.enum", "unknown enum 'Nope'"),
        (field("a", {"dict": ["str"]}), ".type.dict", "[key type, value type]"),
        (field("a", {"union": []}), ".type.union", "cannot be empty"),
        (field("a", {"literal": [True]}), ".type.literal[0]", "got true"),
        (field("a", {"literal": [1 << 64]}), ".type.literal[0]", "64-bit"),
        (field("a", nested_list(32)), ".type" + ".list" * 32, "limit of 32 levels"),
        (field("a", {"tuple": ["int"] * 1000}), ".type.tuple[999]", "1,000 parts"),
        (field("a", defualt=1), "", "unknown key 'defualt'; the nearest known one is 'default'"),
        (field("a", default={"$bytes": "xy"}), ".default", "not hex"),
        (field("a", default=1 << 64), ".default", "cannot be sent"),
        (field("a", default="\ud800"), ".default", "cannot be sent"),
        (field("a", default="x" * 5000), ".default", "4,096"),
        (field("a", default=1, computed_default="f()"), "", "not both"),
        (field("a", doc="\x1b[2J"), ".doc", "control character"),
        (field("\x1b[2J"), ".name", "printable characters, got '\\x1b[2J'"),
        (field(""), ".name", "printable"),
        (field(7), ".name", "expected a string, got 7"),
        (field("first"), "", "'first' stands twice"),
        ({"name": "a"}, "", "'type' is missing"),
        ([], "", "expected an object, got an array"),
    ],
)
def test_malformed_field_is_refused_with_its_place(given, place, reason):
    with pytest.raises(schema.SchemaError) as caught:
        described({"M": struct(field("first"), given)})
    assert str(caught.value).startswith(f"schema: messages.M.fields[1]{place}: ")
    assert reason in str(caught.value)
    assert caught.value.path[:4] == ("messages", "M", "fields", 1)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "line 1, column 1: not valid JSON"),
        (b'{\n "a": 1,\n "b" 2}', "line 3, column 6"),
        (b'{"a": "\xff"}', "byte 7: not UTF-8"),
        (b"[]", "expected an object"),
        (b'{"$schema": "x"}', "not a schema file"),
        (b'{"ts_wire_schema": 3, "new": 1}', "format version 3, .* upgrade ts_wire"),
        (b'{"ts_wire_schema": true}', "expected an integer"),
        (b'{"ts_wire_schema": ' + b"9" * 9_000 + b"}", "format version"),
        (b'{"ts_wire_schema": 1, "name": "a", "name": "b"}', "'name' stands twice"),
        (b" " * (limits.MAX_FILE_BYTES + 1), "limit of 8 MiB"),
        (document({"M": struct(layout="list")}), "messages.M.layout: unknown layout"),
        (document({"M": struct(reply="R")}), "messages.M.reply: unknown message 'R'"),
        (document({"M": struct(layout="array", tag="M")}), "messages.M.tag: "),
        (document({"M": struct(layout="map", tag="M")}), "tag_field"),
        (document({"M": struct(*[field("a")] * 1001)}), "limit of 1,000"),
        (document({f"M{n}": {} for n in range(5001)}), "limit of 5,000"),
        (document({}, enums={"E": {}}), "enums.E: an enum needs a member"),
        (document({}, unions={"U": ["M"]}), r"unions.U\[0\]: unknown message"),
        (document({}, request_types={"a": {"byte": 256, "payload": "any"}}), "0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_is_refused(data, reason):
    with pytest.raises(schema.SchemaError, match=reason):
        schema.loads(data if isinstance(data, bytes) else json.dumps(data))


def test_deep_nesting_is_refused_whatever_the_recursion_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        with pytest.raises(schema.SchemaError, match=r"column 97: .*limit of 96 levels"):
            schema.loads(b"[" * 1_000_000)
    finally:
        sys.setrecursionlimit(limit)


def test_deepest_type_is_read():
    deepest = "int"
    for _ in range(limits.MAX_TYPE_DEPTH - 1):
        deepest = {"tuple": [deepest]}
    assert described({"M": struct(field("a", deepest))}).classes()["M"].tag() == "M"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_file_is_read_as_any_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "engine.json"
    path.write_bytes(FIXTURE.replace("\n", "\r\n").encode(encoding))
    assert schema.load(path) == schema.loads(FIXTURE)


def test_unreadable_file_is_named(tmp_path):
    with pytest.raises(schema.SchemaError, match=r"absent\.json: No such file"):
        schema.load(tmp_path / "absent.json")


def places(data):
    for key in range(len(data)) if isinstance(data, list) else data:
        yield data, key
        if isinstance(data[key], (list, dict)):
            yield from places(data[key])


@settings(max_examples=200)
@given(st.data())
def test_a_changed_file_is_refused_or_wholly_usable(data):
    changed = json.loads(FIXTURE)
    spots = list(places(changed))
    parts = [json.dumps(holder[key]) for holder, key in spots]
    for _ in range(data.draw(st.integers(1, 2))):
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        holder[key] = json.loads(data.draw(st.sampled_from(parts)))
    try:
        loaded = schema.loads(json.dumps(changed))
    except schema.SchemaError as error:
        assert str(error).isprintable()
        return
    assert schema.loads(loaded.dumps()) == loaded
    assert schema.compare(loaded, loaded) == []
    assert all(str(each).isprintable() for each in schema.compare(schema.loads(FIXTURE), loaded))
    assert len(loaded.classes()) >= len(loaded.messages) - 1
    assert json.loads(json_schema.json_schema(loaded))
    assert listing.markdown(loaded)


def test_character_that_spoils_a_long_name_is_named():
    with pytest.raises(schema.SchemaError, match=r"name: expected .*, with '\\xa0'"):
        described({}, name="x" * 100 + "\xa0")
