"""A recording's notes: JSON objects that keep what was known beside the messages."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from typing import Any, get_args, get_type_hints

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.message import ConnectionChange, Socket
from ts_wire.observer.findings import Finding
from ts_wire.wording import printable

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


def read(data: bytes, coverage: Coverage) -> list[ConnectionChange]:
    """Add a note to the coverage, and return its changes. Unknown keys are ignored.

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
    return ConnectionChange(kind, time, socket, address, peer, engine)


def _add_finding(note: object, coverage: Coverage) -> None:
    rule, text = _given(note, "rule", str) or "", _given(note, "text", str) or ""
    is_fault = bool(_given(note, "is_fault", bool))
    if more := _MORE_FINDINGS.fullmatch(text):
        coverage.findings.count_more(rule, is_fault, int(more[1].replace(",", "")))
    else:
        coverage.findings.add(Finding(rule, text, is_fault, _given(note, "index", int)))
