"""Turns what was kept of a capture into the page's data, within the page's size.

Each part has an allowance of bytes. Records and messages come most important first, so what does
not fit is what matters least.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from ts_wire.capture.display.page.messages import message_json
from ts_wire.capture.display.page.spool import Spool
from ts_wire.capture.display.spans import span_of
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, RequestRecord, StateRecord
from ts_wire.wording import RID_WIDTH, clipped, printable

Json = dict[str, Any]
# With the series and the page's own code, these come to less than 10 MB.
ALLOWANCES = {
    "findings": 600_000,
    "requests": 2_600_000,
    "calls": 700_000,
    "states": 700_000,
    "messages": 3_800_000,
    "ids": 500_000,
}
_LONGEST_TEXT = 600
_MOST_OF_A_LIST = 20


def script_text(data: object) -> str:
    """Return JSON that cannot end the script element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Contents:
    def __init__(self, spool: Spool, is_timed: bool) -> None:
        self._spool, self._is_timed = spool, is_timed
        self._left = dict(ALLOWANCES)
        # By key, the index of each message that something refers to, and the request it is for.
        self._wanted: dict[str, tuple[int, str | None]] = {}
        self._row_keys: dict[tuple[int, str], str] = {}
        self._first_with_defaults: dict[object, str] = {}

    def findings(self, findings: Iterable[Finding], named: Iterable[Iterable[int]]) -> list[Json]:
        """`named` has the keys of each finding's records."""
        return self._fitting("findings", map(self._finding, findings, named))

    def records(self, part: str, keys: Iterable[int]) -> list[Json]:
        return self._fitting(part, map(self._record, dict.fromkeys(keys)))

    def short_ids(self, keys: Iterable[int]) -> dict[int, str]:
        """Return the requests' ids as a terminal shortens them, which `--rid` takes."""
        records = ((key, self._spool.record(key)) for key in sorted(keys))
        ids = (
            {"key": key, "rid": clipped(_plain(record.rid), RID_WIDTH)}
            for key, record in records
            if isinstance(record, RequestRecord)
        )
        return {each["key"]: each["rid"] for each in self._fitting("ids", ids)}

    def messages(self, findings: Sequence[Json], *parts: Sequence[Json]) -> dict[str, Json]:
        """Return the findings' messages, and then those of the parts' records by turns."""
        items = [*findings, *(item for tier in zip_longest(*parts) for item in tier if item)]
        keys = list(dict.fromkeys(key for item in items for key in item["messages"]))
        return dict(zip(keys, self._fitting("messages", self._messages(keys)), strict=False))

    def _messages(self, keys: Iterable[str]) -> Iterator[Json]:
        for key in keys:
            index, rid = self._wanted[key]
            entry = self._spool.entry(index)
            message = message_json(entry, rid) | {"elapsed": _plain(entry.elapsed)}
            # Most messages of a type have the same defaults, so later ones refer to the first.
            first = self._first_with_defaults.setdefault(tuple(message["defaults"]), key)
            yield message if first == key else message | {"defaults": first}

    def _fitting(self, part: str, items: Iterable[Json]) -> list[Json]:
        fitting = []
        for item in items:
            self._left[part] -= len(script_text(item)) + 16
            if self._left[part] < 0:
                break
            fitting.append(item)
        return fitting

    def _keys(self, indexes: Iterable[int | None], rid: str | None = None) -> list[str]:
        """Return the messages' keys, which start with their indexes."""
        keys = []
        for index in dict.fromkeys(indexes):
            if index is None or not 1 <= index <= self._spool.count:
                continue
            key = str(index)
            if rid is not None and len(self._spool.entry(index).rids) > 1:
                # Each request of a batch sees its own row.
                key = self._row_keys.setdefault((index, rid), f"{index}/{len(self._row_keys)}")
            self._wanted[key] = index, rid
            keys.append(key)
        return keys

    def _finding(self, finding: Finding, named: Iterable[int]) -> Json:
        names = "rule", "text", "is_fault", "index", "seconds", "count", "frontend", "engine"
        data = {name: getattr(finding, name) for name in names} | {"start": None, "end": None}
        if self._is_timed:
            data["start"] = data["end"] = finding.elapsed
        if finding.index is not None and 1 <= finding.index <= self._spool.count:
            entry = self._spool.entry(finding.index)
            data["start"] = data["end"] = entry.elapsed if self._is_timed else entry.index
            data["frontend"] = finding.frontend or entry.frontend
            data["engine"] = entry.engine if finding.engine is None else finding.engine
        messages = self._keys([finding.index, *finding.evidence[:_MOST_OF_A_LIST]], finding.rid)
        return {**_plain(data), "messages": messages, "named": list(named)}

    def _record(self, key: int) -> Json:
        record = self._spool.record(key)
        data = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        data["start"], data["end"] = span_of(record, self._is_timed, self._spool.count)
        match record:
            case RequestRecord():
                longest = sorted(record.stalls, key=lambda stall: stall.start - stall.end)
                stalls = sorted(longest[:_MOST_OF_A_LIST], key=lambda stall: stall.start)
                data["stalls"] = [stall._asdict() for stall in stalls if self._is_timed]
                indexes = [record.index, *(stall.since for stall in stalls), record.last_index]
                messages = self._keys(indexes, record.rid)
            case CallRecord():
                data["is_wait_known"] = record.end is not None
                messages = self._keys([record.index, record.reply_index])
            case StateRecord():
                messages = self._keys([record.index, record.last_index])
        return {**_plain(data), "messages": messages, "key": key}


def _plain(value: Any) -> Any:
    """Return a value that is short, printable and valid as JSON."""
    if isinstance(value, str):
        return clipped(printable(clipped(value, _LONGEST_TEXT)), _LONGEST_TEXT)
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value[:_MOST_OF_A_LIST])) if isinstance(value, list) else value
