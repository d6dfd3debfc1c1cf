"""Keeps a capture's messages and records on disk until the page knows which of them it shows.

That is known only at the end, and standard input cannot be read twice.
"""

import contextlib
import dataclasses
import operator
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgpack

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.message import CapturedMessage
from ts_wire.observer.records import CallRecord, Record, RequestRecord, Stall, StateRecord

# Where an item starts in its file, and its size.
_PLACE = struct.Struct("<QQ")
_KINDS = RequestRecord, CallRecord, StateRecord
_FIELDS = [[field.name for field in dataclasses.fields(kind)] for kind in _KINDS]
_GETTERS = [operator.attrgetter(*names) for names in _FIELDS]


class _DiskList:
    """Plain values, numbered from 1. Nothing may be appended once one has been read."""

    def __init__(self, items: IO[bytes], places: IO[bytes]) -> None:
        self.count = self._size = 0
        self._items, self._places = items, places
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack

    def append(self, item: object) -> None:
        data = self._pack(item)
        self._items.write(data)
        self._places.write(_PLACE.pack(self._size, len(data)))
        self._size += len(data)
        self.count += 1

    def read(self, number: int) -> Any:
        self._places.seek((number - 1) * _PLACE.size)
        start, size = _PLACE.unpack(self._places.read(_PLACE.size))
        self._items.seek(start)
        return msgpack.unpackb(self._items.read(size))


class Spool(contextlib.ExitStack):
    """Takes every entry in order, and every record. Its nameless files vanish with the process."""

    def __init__(self, folder: Path | None, catalog: Catalog) -> None:
        super().__init__()
        self._catalog = catalog
        files = [self.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(4)]  # noqa: SIM115
        self._messages, self._records = _DiskList(*files[:2]), _DiskList(*files[2:])

    @property
    def count(self) -> int:
        """How many messages it has."""
        return self._messages.count

    def add_record(self, record: Record) -> int:
        """Return the record's key."""
        kind = _KINDS.index(type(record))
        self._records.append((kind, _GETTERS[kind](record)))
        return self._records.count

    def record(self, key: int) -> Record:
        kind, values = self._records.read(key)
        record: Record = _KINDS[kind](**dict(zip(_FIELDS[kind], values, strict=True)))
        if isinstance(record, RequestRecord):
            record.stalls = [Stall(*stall) for stall in record.stalls]
        return record

    def records(self) -> Iterator[tuple[int, Record]]:
        return ((key, self.record(key)) for key in range(1, self._records.count + 1))

    def add(self, entry: Entry) -> None:
        message = entry.message
        self._messages.append(
            (
                (message.frames, message.time, message.socket, message.sender),
                (entry.dialect, entry.frontend, entry.engine, entry.elapsed, entry.reply_to),
                message.type_name,
            )
        )

    def entry(self, index: int) -> Entry:
        """Decode a message again."""
        sent, context, type_name = self._messages.read(index)
        dialect_name, frontend, engine, elapsed, reply_to = context
        message = CapturedMessage(*sent)
        message.type_name = type_name
        dialect = next(each for each in self._catalog.dialects if each.name == dialect_name)
        tag, value, error = self._catalog.decode(message, dialect)
        entry = Entry(index, message, tag, value, error, engine, elapsed, reply_to)
        translate = None if error else dialect.translator(tag, type(value))
        entry.frontend, entry._meaning = frontend, translate(value) if translate else None
        return entry
