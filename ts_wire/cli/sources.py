"""What every command takes for a schema."""

import sys
from collections.abc import Mapping
from pathlib import Path

from ts_wire import TokenizedGenerateReqInput, Wire, schema
from ts_wire.messages.catalog import STRUCTS
from ts_wire.schema import limits
from ts_wire.schema.api import from_reference
from ts_wire.schema.file import shipped
from ts_wire.schema.references import is_reference
from ts_wire.schema.source.files import is_archive


def schema_of(source: str | None, everything: bool = False) -> schema.Schema:
    """Return the description of a source, or ours. Raises SchemaError."""
    if source is None:
        return schema.current()
    if source == "-":
        return schema.loads(sys.stdin.buffer.read(limits.MAX_FILE_BYTES + 1))
    if is_reference(source):
        return from_reference(source)
    path = Path(source)
    if source in shipped.NAMES and not path.exists():
        return schema.revision(source)
    is_source = path.is_dir() or path.suffix == ".py" or is_archive(path)
    if not is_source and (path.exists() or path.suffix == ".json"):
        return schema.load(path)
    return schema.export(source, everything=everything)


def classes_to_read_with(source: str) -> Mapping[str, type[Wire]]:
    """`module:Name` may name only a part of TokenSpeed's messages. Ours then read the rest."""
    classes = schema_of(source).classes()
    is_a_part = is_reference(source) and TokenizedGenerateReqInput.tag() in classes
    return {**STRUCTS, **classes} if is_a_part else classes
