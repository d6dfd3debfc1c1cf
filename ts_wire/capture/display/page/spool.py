"""Keeps a capture's messages on disk until the page knows which of them it shows.

That is known only at the end, and standard input cannot be read twice.
"""

import contextlib
import struct
import tempfile
from pathlib import Path

import msgpack

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.message import CapturedMessage

# Where a message starts in the spool, and its size.
_PLACE = struct.Struct("<QQ")


class Spool(contextlib.ExitStack):
    """Takes every entry in order. Its files have no name, so they vanish with the process."""

    def __init__(self, folder: Path | None, catalog: Catalog) -> None:
        super().__init__()
        self.count = 0
        self._catalog = catalog
        self._messages = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._places = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._size = 0
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack

    def add(self, entry: Entry) -> None:
        message = entry.message
        data = self._pack(
            (
                (message.frames, message.time, message.socket, message.sender),
                (entry.dialect, entry.frontend, entry.engine, entry.elapsed, entry.reply_to),
                message.type_name,
            )
        )
        self._messages.write(data)
        self._places.write(_PLACE.pack(self._size, len(data)))
        self._size += len(data)
        self.count += 1

    def entry(self, index: int) -> Entry:
        """Decode a message again. Nothing may be added after this."""
        self._places.seek((index - 1) * _PLACE.size)
        start, size = _PLACE.unpack(self._places.read(_PLACE.size))
        self._messages.seek(start)
        sent, context, type_name = msgpack.unpackb(self._messages.read(size))
        dialect_name, frontend, engine, elapsed, reply_to = context
        message = CapturedMessage(*sent)
        message.type_name = type_name
        dialect = next(each for each in self._catalog.dialects if each.name == dialect_name)
        tag, value, error = self._catalog.decode(message, dialect)
        entry = Entry(index, message, tag, value, error, engine, elapsed, reply_to)
        translate = None if error else dialect.translator(tag, type(value))
        entry.frontend, entry._meaning = frontend, translate(value) if translate else None
        return entry
