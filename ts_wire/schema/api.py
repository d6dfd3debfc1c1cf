"""`Schema`, and each way to get one.

The folders beside this file work on a `Description`, which is only data. A `Schema` is one with
the methods that need those folders.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, final

from ts_wire.schema.describe import describe_classes, own_messages
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.file import reader, shipped, writer
from ts_wire.schema.model import Description
from ts_wire.schema.references import import_reference, messages_of
from ts_wire.schema.render.classes import Built, build
from ts_wire.schema.source.exporter import export_files
from ts_wire.schema.source.files import read_source
from ts_wire.wire import Wire


@final
class Schema(Description):
    """One revision of a protocol.

    Of the attributes only `name` and `remarks` are public. For the rest, read `dumps()`.
    """

    def classes(self) -> Mapping[str, type[Wire]]:
        """Return a dataclass for each message, by tag, or by name where it has none.

        Raises:
            SchemaError: The structs nest too deeply to be planned.
        """
        return self._built.classes

    def family(self) -> type[Wire]:
        """Return the base whose `decode` picks among the tagged `classes`, as `Message` does."""
        return self._built.family

    def dumps(self) -> str:
        """Return the text of the schema file."""
        return writer.dumps(self)

    @functools.cached_property
    def _built(self) -> Built:
        return build(self)

    def __repr__(self) -> str:
        return f"<Schema {self.name!r}: {len(self.messages)} messages>"


@functools.cache
def current() -> Schema:
    """Return the description of ts_wire's own messages."""
    return _as_schema(own_messages())


@functools.cache
def revision(name: str) -> Schema:
    """Return a description that ships with ts_wire: one of `REVISIONS`, or `vllm-0.35.0`.

    Raises:
        SchemaError: There is none of that name.
    """
    return _as_schema(shipped.read(name))


def load(path: str | os.PathLike[str]) -> Schema:
    """Read a schema file.

    Raises:
        SchemaError: It is unreadable, malformed, past a limit or of a newer format.
    """
    return _as_schema(reader.load(path))


def loads(data: bytes | str) -> Schema:
    """Read the contents of a schema file.

    Raises:
        SchemaError: They are malformed, past a limit or of a newer format.
    """
    return _as_schema(reader.loads(data))


def export(source: str | os.PathLike[str], *, everything: bool = False) -> Schema:
    """Describe the Structs and `Wire` classes of a folder, Python file, wheel, sdist or package.

    The source is parsed, and never imported or run.

    Args:
        everything: In a large source, take the structs that look like no messages too.

    Raises:
        SourceError: It cannot be found or parsed, is past a limit, or declares no struct.
    """
    return _as_schema(export_files(read_source(source), everything))


def from_classes(*classes: Any, name: str = "classes") -> Schema:
    """Describe Structs, dataclasses, `Wire` classes, families or unions, and all that they hold.

    Raises:
        SchemaError: One is none of these, is wrongly declared, or is past a limit.
    """
    described = describe_classes(name, messages_of(*classes))
    try:
        # What a file could not hold is refused here, so that every export can be read back.
        checked = reader.loads(writer.dumps(described))
    except SchemaError as error:
        raise SchemaError(f"{described.name}: cannot be described: {error}") from None
    return _as_schema(dataclasses.replace(checked, root=described.root))


def from_reference(reference: str) -> Schema:
    """Import and describe `module:Name`. Raises SchemaError."""
    return from_classes(*import_reference(reference), name=reference)


def _as_schema(description: Description) -> Schema:
    names = [field.name for field in dataclasses.fields(description)]
    return Schema(**{name: getattr(description, name) for name in names})
