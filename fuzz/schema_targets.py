"""The target for schema files: read, compare, write again, build classes and use them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import ts_wire
from ts_wire import schema as schemas
from ts_wire.schema.render.json_schema import json_schema
from ts_wire.schema.render.listing import markdown

_ROOT = Path(__file__).parent.parent
_previous: list[schemas.Schema] = []


def schema(data: bytes) -> None:
    try:
        loaded = schemas.loads(data)
    except schemas.SchemaError as error:
        assert str(error).isprintable()
        return
    assert schemas.loads(loaded.dumps()).dumps() == loaded.dumps()
    json_schema(loaded)
    markdown(loaded)
    assert schemas.compare(loaded, loaded) == []
    for other in _previous:
        assert all(str(finding).isprintable() for finding in schemas.compare(other, loaded))
    _previous[:] = [loaded]
    with contextlib.suppress(schemas.SchemaError):
        for cls in loaded.classes().values():
            encoder = ts_wire.Encoder()
            encoder.write({"tagged": [cls.tag()], "array": [], "map": {}}[cls.__wire__.layout])
            # A default need not fit its type, as in msgspec; then encoding names the field.
            with contextlib.suppress(ts_wire.DecodeError, ts_wire.EncodeError):
                cls.decode(encoder.getvalue()).encode()


def schema_seeds() -> Iterator[bytes]:
    """Yield a small schema for each struct, with only what that struct names."""
    yield (_ROOT / "tests/data/schemas/version-1.json").read_bytes()
    whole = json.loads((_ROOT / "schemas/revision-1.json").read_bytes())
    for name in whole["messages"]:
        structs = {name: whole["messages"][name]}
        for _ in range(4):  # structs nest no deeper
            text = json.dumps(structs)
            structs = {key: each for key, each in whole["messages"].items() if f'"{key}"' in text}
        for struct in structs.values():
            struct.pop("doc", None)
        unions = {"Some": [key for key, each in structs.items() if each["layout"] == "tagged"]}
        part = whole | {"messages": structs, "unions": unions if unions["Some"] else {}}
        payload = {"struct": name}
        part["request_types"] = {"add": {"byte": 0, "payload": payload}}
        yield json.dumps(part, separators=(",", ":")).encode()
