"""A recording with a size limit, which keeps the latest traffic.

When the file is full, its newer half is copied to a new file, which then takes its name. So it is
a whole recording at every moment, also if the recorder is killed.
"""

import contextlib
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.recording import notes
from ts_wire.capture.formats.recording.layout import HEADER
from ts_wire.capture.formats.recording.writer import note_records, open_private, records_of
from ts_wire.capture.message import CapturedMessage, ConnectionChange
from ts_wire.text import counted

SMALLEST_LIMIT = 1 << 14
_CUTS_IN_A_FILE = 16


class _Cut(NamedTuple):
    """A place where a shortened file can start, and the note that it would start with."""

    offset: int
    note: bytes


class FlightRecorder:
    """Writes a new file. With `limit`, that holds at most so many bytes."""

    def __init__(self, path: str, limit: int | None) -> None:
        self._path, self._limit = os.path.realpath(path), limit
        self._file: BinaryIO = open_private(path, is_new=True)
        self._size = self._count = 0
        self._cuts: deque[_Cut] = deque()
        self._connections: dict[object, ConnectionChange] = {}
        self._schemas = notes.Schemas()
        self._append([HEADER])

    def write(self, message: CapturedMessage) -> None:
        pieces, schema = records_of(message), note_records(*self._schemas.notes_before(message))
        if schema and (self._limit is None or sum(map(len, schema)) <= self._limit // 4):
            self._add(schema)
        if self._limit is not None and sum(map(len, pieces)) > self._limit // 2:
            skipped = Coverage(last_changes=[*message.changes, ConnectionChange("gap")])
            size = counted(sum(map(len, message.frames)), "byte")
            skipped.findings.remark("gap", f"a message of {size} is over half of the size limit")
            pieces = note_records(notes.of_coverage(skipped))
        self._add(pieces)
        self._count += 1
        self._follow(message.changes)

    def write_moment(self, time: float, changes: Sequence[ConnectionChange]) -> None:
        """Say that nothing else has happened up to a time, so that a reader sees the silence."""
        self.finish(Coverage(last_changes=list(changes), end_time=time))
        self._follow(changes)

    def _follow(self, changes: Sequence[ConnectionChange]) -> None:
        for change in changes:
            key = change.socket, change.address, change.peer
            if change.kind == "closed":
                self._connections.pop(key, None)
            elif change.kind != "gap":
                self._connections[key] = change._replace(kind="joined", time=None)

    def finish(self, coverage: Coverage) -> None:
        """Add what was learned beside the messages."""
        self._add(note_records(notes.of_coverage(coverage)))

    def close(self) -> None:
        # What a full disk left in the buffer has been reported already.
        with contextlib.suppress(OSError):
            self._file.close()

    def _add(self, pieces: list[bytes]) -> None:
        limit, size = self._limit, sum(map(len, pieces))
        if limit is not None:
            is_full = self._size + size > limit
            last = self._cuts[-1].offset if self._cuts else 0
            if is_full or self._size - last >= limit // _CUTS_IN_A_FILE:
                self._cuts.append(_Cut(self._size, self._opening_note(limit)))
            if is_full:
                self._shorten(min(limit // 2, limit - size))
        self._append(pieces)

    def _opening_note(self, limit: int) -> bytes:
        coverage = Coverage(joined_late=True, last_changes=list(self._connections.values()))
        text = f"the size limit dropped the {counted(self._count, 'message')} before these"
        coverage.findings.remark("dropped", text)
        note = b"".join(note_records(notes.of_coverage(coverage)))
        if len(note) > limit // 4:
            coverage.last_changes = []
            note = b"".join(note_records(notes.of_coverage(coverage)))
        schemas = b"".join(note_records(*self._schemas.all_notes()))
        return note + schemas if len(note + schemas) <= limit // 4 else note

    def _shorten(self, most: int) -> None:
        """Start the file at the earliest cut that leaves at most `most` bytes."""
        cut = self._cuts.popleft()
        while self._cuts and len(HEADER) + len(cut.note) + self._size - cut.offset > most:
            cut = self._cuts.popleft()
        directory, name = os.path.split(self._path)
        descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=directory)
        new = os.fdopen(descriptor, "wb")
        try:
            new.write(HEADER + cut.note)
            with open(self._path, "rb") as old:
                old.seek(cut.offset)
                shutil.copyfileobj(old, new)
            new.flush()
            os.replace(temporary, self._path)
        except OSError:
            os.unlink(temporary)
            new.close()
            raise
        self._file.close()
        shift = new.tell() - self._size
        self._file, self._size = new, new.tell()
        self._cuts = deque(each._replace(offset=each.offset + shift) for each in self._cuts)

    def _append(self, pieces: list[bytes]) -> None:
        self._file.writelines(pieces)
        self._file.flush()
        self._size += sum(map(len, pieces))
