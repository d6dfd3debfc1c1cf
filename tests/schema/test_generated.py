"""What is generated is fresh, and the current revision breaks no released one."""

import pytest

import ts_wire
from tests import regenerate
from tests.support import DATA, ROOT
from ts_wire import schema
from ts_wire.messages.catalog import STRUCTS
from ts_wire.schema.file import shipped

*RELEASED, CURRENT = schema.REVISIONS


def test_derived_files_are_fresh():
    assert list(regenerate.stale()) == [], "run: python -m tests.regenerate"


def test_one_command_rewrites_what_is_stale_or_missing(tmp_path):
    for path in regenerate.DERIVED:
        (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / "docs/messages.md").write_text("# Messages\n")
    assert regenerate.stale(tmp_path).keys() == regenerate.DERIVED.keys()
    regenerate.regenerate(tmp_path)
    assert regenerate.stale(tmp_path) == {}


@pytest.mark.parametrize("name", RELEASED)
def test_current_revision_keeps_all_of_a_released_one(name):
    released, current = schema.revision(name), schema.current()
    assert [str(each) for each in schema.compare(released, current) if each.breaking] == []
    # Between two engines these are remarks. We may not drop what we have released.
    for struct in released.messages.values():
        kept = {field.name for field in current.messages[struct.name].fields}
        assert kept >= {field.name for field in struct.fields}
    for kind, request_type in released.request_types.items():
        assert current.request_types[kind].byte == request_type.byte


def test_every_file_in_schemas_is_a_known_revision():
    names = {path.name for path in (ROOT / "schemas").glob("*.json")} - {"inspect.schema.json"}
    assert names == {f"{name}.json" for name in shipped.NAMES}
    assert schema.revision(CURRENT) == schema.current()
    with pytest.raises(schema.SchemaError, match=r"unknown revision .*release-0\.1\.1"):
        schema.revision("../inspect.schema")


def test_description_has_every_struct_with_its_documentation_and_reply():
    current = schema.current()
    assert list(current.messages) == list(STRUCTS)
    assert all(struct.doc for struct in current.messages.values())
    replies = [current.messages[name].reply for name in current.unions["ControlRequest"]]
    assert sorted(replies) == sorted(current.unions["ControlOutput"])
    group = current.messages["InitWeightsUpdateGroupReqInput"]
    assert (group.direction, current.messages[group.reply].direction) == (
        "to_engine",
        "from_engine",
    )
    assert group.fields[5].doc == "The size of the whole group, trainer included."


def test_no_public_message_is_missing_from_the_description():
    public = (getattr(ts_wire, name) for name in ts_wire.__all__)
    classes = [each for each in public if isinstance(each, type) and issubclass(each, ts_wire.Wire)]
    sent = {cls.tag() for cls in classes if not cls.__wire__.is_family} - {"Wire"}
    assert sent == schema.current().messages.keys()


def test_format_version_1_stays_readable():
    old = schema.load(DATA / "schemas" / "version-1.json")
    payload = bytes.fromhex("93a450696e67 02 92a178a179")
    ping = old.family().decode(payload)
    assert (ping.mode.name, ping.names, ping.ratio) == ("SLOW", ["x", "y"], float("inf"))
    assert type(ping).reply_type() is old.classes()["pong"]
    assert schema.loads(old.dumps()) == old
