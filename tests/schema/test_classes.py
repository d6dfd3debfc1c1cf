import dataclasses
import gc
import weakref

import msgpack
import pytest

import ts_wire
from tests.schema.support import described, field, struct
from tests.support import VECTORS, from_hex
from ts_wire import schema
from ts_wire.codec.json_form import from_json, to_json

pytestmark = pytest.mark.usefixtures("backend")
CODE = "__import__('sys').exit(3)"


def one_class(*fields, **sections):
    return described({"M": struct(*fields)}, **sections).classes()["M"]


def test_classes_from_the_file_read_and_write_every_vector():
    classes = schema.revision("revision-1").classes()
    for vector in VECTORS:
        value = classes[vector["type"]].decode_frames(from_hex(vector["frames"]))
        assert to_json(value) == vector["value"]
        frames = [bytes(frame).hex() for frame in value.encode_frames()]
        assert frames == vector.get("rewritten", vector["frames"])


def test_classes_of_the_release_write_its_shorter_layouts():
    classes = schema.revision("release-0.1.1").classes()
    vectors = [
        vector for vector in VECTORS if "rewritten" in vector and vector.get("writer") == "0.1.1"
    ]
    assert vectors
    for vector in vectors:
        value = classes[vector["type"]].decode_frames(from_hex(vector["frames"]))
        assert [bytes(frame).hex() for frame in value.encode_frames()] == vector["frames"]


def test_classes_stay_out_of_our_families():
    other = described({"FlushCacheReqOutput": struct(field("count")), "Novel": struct()})
    reply = other.family().decode(msgpack.packb(["FlushCacheReqOutput", 3]))
    assert (type(reply), reply.count) == (other.classes()["FlushCacheReqOutput"], 3)
    assert not ts_wire.Message.knows("Novel")
    ours = ts_wire.FlushCacheReqOutput(success=True)
    assert (
        ts_wire.Message.decode(ours.encode()) == ts_wire.ControlOutput.decode(ours.encode()) == ours
    )


def test_no_name_or_default_is_evaluated():
    names = [CODE, f"a={CODE}", "class", "tag", "tag_", "encode", "self", "unknown_fields", "mro"]
    names += ["__class__", "__slots__", "_x", "é", "1", "-", "+", "None", "reply_type", "MISSING"]
    literal = {"list": {"literal": [CODE]}}
    fields = [field(name, "str", default=CODE) for name in names]
    fields += [field("e", {"enum": CODE}, default=CODE), field("l", literal, default=[CODE])]
    members = {name: name for name in [*names, "name", "value", "_missing_", "upper"]}
    cls = described({CODE: struct(*fields, layout="map")}, enums={CODE: members}).classes()[CODE]
    expected = dict.fromkeys([*names, "e"], CODE) | {"l": [CODE]}
    assert msgpack.unpackb(cls().encode()) == expected
    assert cls.decode(msgpack.packb({"e": "upper"})).e.value == "upper"
    assert from_json(cls.__wire__.node, to_json(cls())) == cls()
    assert CODE in repr(cls())


def test_defaults_have_their_field_s_type_and_are_not_shared():
    cls = one_class(
        field("mode", {"enum": "Mode"}, default=2),
        field("shape", {"var_tuple": "int"}, default=[1, 2]),
        field("data", "bytes", default={"$bytes": "ff"}),
        field("rows", {"list": {"list": "int"}}, default=[[1]]),
        enums={"Mode": {"A": 1, "B": 2}},
    )
    cls().rows[0].append(2)
    value = cls.decode(msgpack.packb(["M"]))
    assert (value.mode.name, value.shape, value.data, value.rows) == ("B", (1, 2), b"\xff", [[1]])


def test_nil_default_of_a_type_without_nil_is_readable():
    assert one_class(field("count", default=None)).decode(msgpack.packb(["M", None])).count is None


def test_computed_default_must_be_given_to_encode():
    cls = one_class(field("id", "str", computed_default="default_factory=new_id"))
    assert cls.decode(msgpack.packb(["M"])).id is None
    with pytest.raises(ts_wire.EncodeError, match=r"M\.id"):
        cls().encode()


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ({"union": [{"list": "int"}, {"list": "str"}]}, ["a"]),
        ({"union": ["str", {"literal": ["a"]}]}, "b"),
        ({"dict": [{"list": "int"}, "str"]}, {(1, 2): "a"}),
        ({"set": "int"}, [2, 1, 2]),
        ({"tuple": []}, ()),
    ],
)
def test_types_that_a_declaration_could_not_have_are_usable(type_, value):
    payload = msgpack.packb(["M", value])
    decoded = one_class(field("a", type_)).decode(payload)
    assert (decoded.a, decoded.encode()) == (value, payload)


def test_types_are_checked():
    with pytest.raises(ts_wire.DecodeError, match=r"M\.a\[1\]: expected int"):
        one_class(field("a", {"list": "int"})).decode(msgpack.packb(["M", [1, "x"]]))


def test_tags_of_every_kind():
    classes = described(
        {
            "Named": struct(tag="n"),
            "Rival": struct(field("a"), tag="n"),
            "Numbered": struct(field("tag"), tag=7),
            "Keyed": struct(field("a"), layout="map", tag="k", tag_field="type"),
        }
    ).classes()
    assert set(classes) == {"n", "Rival", "Numbered", "Keyed"}
    assert msgpack.unpackb(classes["n"]().encode()) == ["n"]
    assert msgpack.unpackb(classes["Rival"](a=1).encode()) == ["n", 1]
    assert msgpack.unpackb(classes["Keyed"](a=1).encode()) == {"type": "k", "a": 1}
    assert dataclasses.astuple(classes["Numbered"].decode(msgpack.packb([7, 1])))[1:] == (7, 1)
    with pytest.raises(ts_wire.DecodeError):
        classes["Numbered"].decode(msgpack.packb([8, 1]))


def test_structs_may_contain_each_other():
    either = {"union": [{"struct": "A"}, {"struct": "B"}, "nil"]}
    tree = described({name: struct(field("next", either)) for name in "AB"})
    value = tree.family().decode(msgpack.packb(["A", ["B", ["A", None]]]))
    assert [each.tag() for each in (value, value.next, value.next.next)] == ["A", "B", "A"]


def test_a_chain_longer_than_the_stack_is_an_error(backend):
    if backend == "python":
        pytest.skip("planning does not depend on the back end")
    chain = {f"S{n}": struct(field("a", {"struct": f"S{(n + 1) % 1100}"})) for n in range(1100)}
    with pytest.raises(schema.SchemaError, match="nest too deeply"):
        described(chain).classes()


def test_unused_classes_are_freed():
    cls = weakref.ref(one_class(field("a")))
    gc.collect()
    assert cls() is None
