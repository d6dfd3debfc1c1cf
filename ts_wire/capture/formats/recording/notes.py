"""A recording's notes: JSON objects that keep what was known beside the messages."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.message import CapturedMessage, ConnectionChange, Socket
from ts_wire.observer.findings import Finding
from ts_wire.wording import printable

if TYPE_CHECKING:
    from ts_wire.schema import Schema

_MOST_ADDRESSES = 4096
_KINDS = get_args(get_type_hints(ConnectionChange)["kind"])
_MORE_FINDINGS = re.compile(r"and ([\d,]{1,20}) more of this kind")


def of_changes(changes: Sequence[ConnectionChange]) -> bytes:
    return json.dumps({"changes": [change._asdict() for change in changes]}).encode()


def of_coverage(coverage: Coverage) -> bytes:
    note = {
        "changes": [change._asdict() for change in coverage.last_changes],
        "findings": list(map(dataclasses.asdict, coverage.findings.listed())),
        "joined_late": coverage.joined_late,
        "has_gaps": coverage.has_gaps,
        "engines": coverage.engines,
        "end_time": coverage.end_time,
    }
    return json.dumps(note).encode()


class Schemas:
    """The schema that the messages at each address are read by, as the notes so far have said."""

    def __init__(self) -> None:
        self.by_address: dict[str | None, Schema | None] = {}

    def notes_before(self, message: CapturedMessage) -> list[bytes]:
        if self.by_address.get(message.address) is message.schema:
            return []
        self._keep(message.address, message.schema)
        return [_of_schema(message.schema, [message.address])]

    def all_notes(self) -> list[bytes]:
        """Say it all again, for a file that starts here."""
        kept = {id(each): each for each in self.by_address.values() if each is not None}
        return [
            _of_schema(schema, [key for key, each in self.by_address.items() if each is schema])
            for schema in kept.values()
        ]

    def read(self, note: object, coverage: Coverage) -> None:
        from ts_wire.schema import SchemaError

        text, schema = note.get("schema") if isinstance(note, dict) else None, None
        try:
            schema = _schema_in(text) if isinstance(text, str) else None
        except SchemaError as error:
            text = f"the recording's schema is not used: {printable(str(error))}"
            coverage.findings.remark("unread-schema", text)
        for address in _given(note, "addresses", list):
            self._keep(address if isinstance(address, str) else None, schema)

    def _keep(self, address: str | None, schema: "Schema | None") -> None:
        self.by_address[address] = schema
        if len(self.by_address) > _MOST_ADDRESSES:
            del self.by_address[next(iter(self.by_address))]


def _of_schema(schema: "Schema | None", addresses: list[str | None]) -> bytes:
    text = None if schema is None else schema.dumps()
    return json.dumps({"schema": text, "addresses": addresses}).encode()


@functools.lru_cache(maxsize=8)
def _schema_in(text: str) -> "Schema":
    from ts_wire.schema import loads

    return loads(text)


def read(data: bytes, coverage: Coverage, schemas: Schemas) -> list[ConnectionChange]:
    """Add a note to the coverage and the schemas, and return its changes. Unknown keys are ignored.

    Raises:
        ValueError: It is malformed.
    """
    try:
        note = json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    changes = list(map(_change, _given(note, "changes", list) or ()))
    for finding in _given(note, "findings", list) or ():
        _add_finding(finding, coverage)
    if _given(note, "addresses", list):
        schemas.read(note, coverage)
    kinds = {change.kind for change in changes}
    coverage.joined_late |= bool(_given(note, "joined_late", bool)) or "joined" in kinds
    coverage.has_gaps |= bool(_given(note, "has_gaps", bool)) or "gap" in kinds
    coverage.engines = max(coverage.engines, min(_given(note, "engines", int) or 0, 1 << 16))
    coverage.end_time = _given(note, "end_time", float) or coverage.end_time
    return changes


def _given(note: object, key: str, kind: type) -> Any:
    if not isinstance(note, dict):
        raise ValueError("expected an object")
    value: Any = note.get(key)
    if kind is float and type(value) is int and abs(value) < 1 << 53:
        return float(value)
    is_infinite = isinstance(value, float) and not math.isfinite(value)
    if is_infinite or (value is not None and type(value) is not kind):
        raise ValueError(f"{key} has the wrong type")
    return printable(value) if isinstance(value, str) else value


def _change(note: object) -> ConnectionChange:
    kind, socket = _given(note, "kind", str), _given(note, "socket", str)
    if kind not in _KINDS or socket not in (None, *get_args(Socket)):
        raise ValueError("an unknown kind or socket")
    address, peer = _given(note, "address", str), _given(note, "peer", str)
    time, engine = _given(note, "time", float), _given(note, "engine", int)
    process = _given(note, "process", int)
    if process is None and (peer or "").startswith("socket:"):
        # Only a tracer names a peer so. Where it gave no PID, it traced a single process.
        process = 0
    return ConnectionChange(kind, time, socket, address, peer, engine, process)


def _add_finding(note: object, coverage: Coverage) -> None:
    rule, text = _given(note, "rule", str) or "", _given(note, "text", str) or ""
    is_fault = bool(_given(note, "is_fault", bool))
    if more := _MORE_FINDINGS.fullmatch(text):
        coverage.findings.count_more(rule, is_fault, int(more[1].replace(",", "")))
    else:
        coverage.findings.add(Finding(rule, text, is_fault, _given(note, "index", int)))
