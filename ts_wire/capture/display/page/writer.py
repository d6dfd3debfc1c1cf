"""Follows a timeline, and writes its page at the end.

The page is assets/page.html with its style, its scripts and the data filled in. The scripts draw
everything from that data.
"""

import base64
import hashlib
import operator
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import TextIO

from ts_wire.capture.dialects.decoding import PICKLE, UNREADABLE
from ts_wire.capture.display.page import selection
from ts_wire.capture.display.page.contents import Contents, Json, script_text
from ts_wire.capture.display.page.selection import Series
from ts_wire.capture.display.page.spool import Spool
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.frontends.stats import RequestStats
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, Record, RequestRecord

_SCRIPTS = "common items drawing lanes plots details table navigation main"
_DIALECT_NAMES = {"tokenspeed": "TokenSpeed", "vllm": "vLLM"}
_SAID_BY_EVERY_DIALECT = ("Abort", "EngineDead", UNREADABLE, PICKLE)
_MOST_LANES = 1024
# In Unix seconds. A smaller time is no date, and a larger one is no time at all.
_EARLIEST_DATE, _LATEST_TIME = 1e9, 1e11
_WHAT_IS_KEPT = {
    "requests": "faulty, stalled and slow ones first, then an even sample",
    "calls": "failed and slow ones first, then an even sample",
    "states": "long ones first, then an even sample",
    "findings": "faults first",
}


class PageWriter:
    def __init__(self, file: TextIO, title: str, spool: Spool) -> None:
        self._file, self._title, self._spool = file, title, spool
        self._requests = selection.of_requests()
        self._calls = selection.of_calls()
        self._states = selection.of_states()
        self._stats = RequestStats()
        self._tokens = Series(operator.add)
        self._first_token, self._usual_gap, self._longest_gap = (Series(max) for _ in range(3))
        self._lanes: set[tuple[int, int]] = set()
        self._dialects: set[str] = set()
        self._is_timed = True
        self._began = 0.0
        self._start = self._end = 0.0

    def entry(self, entry: Entry) -> None:
        self._spool.add(entry)
        if entry.message.socket != "handshake" and entry.tag not in _SAID_BY_EVERY_DIALECT:
            self._dialects.add(entry.dialect)
        self._add_lane(entry.frontend, entry.engine)
        if entry.elapsed is None or not abs(entry.message.time or 0) < _LATEST_TIME:
            self._is_timed = False
            return
        if entry.index == 1:
            self._began = entry.message.time or 0.0
        self._start, self._end = min(self._start, entry.elapsed), max(self._end, entry.elapsed)
        if tokens := entry.tokens:
            self._tokens.add(entry.elapsed, tokens)

    def record(self, record: Record) -> None:
        self._add_lane(record.frontend, record.engine)
        if isinstance(record, RequestRecord):
            self._requests.add(record)
            self._stats.add(record)
            self._plot(record)
        elif isinstance(record, CallRecord):
            self._calls.add(record)
        else:
            self._states.add(record)

    def finish(self, findings: Sequence[Finding]) -> None:
        assets = resources.files(__package__) / "assets"
        template, style = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css"))
        script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())
        # The browser runs nothing but these two, and fetches nothing, whatever the data holds.
        policy = (
            "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
            f"script-src {_hash_source(script)}; style-src {_hash_source(style)}"
        )
        data = script_text(self._data(findings))
        page = Template(template).substitute(policy=policy, style=style, script=script, data=data)
        self._file.write(page)

    def _add_lane(self, frontend: int | None, engine: int | None) -> None:
        if frontend is not None and engine is not None and len(self._lanes) < _MOST_LANES:
            self._lanes.add((frontend, engine))

    def _plot(self, request: RequestRecord) -> None:
        """Put each wait at the time at which it ended."""
        if request.start is None or request.duration is None or not self._is_timed:
            return
        end = request.start + request.duration
        if request.first_token is not None:
            self._first_token.add(request.start + request.first_token, request.first_token)
        if request.usual_gap is not None:
            self._usual_gap.add(end, request.usual_gap)
        if request.longest_gap is not None:
            stall = max(request.stalls, key=lambda each: each.end - each.start, default=None)
            is_that_stall = stall and stall.end - stall.start <= request.longest_gap * 1.001
            self._longest_gap.add(
                stall.end if stall and is_that_stall else end, request.longest_gap
            )

    def _data(self, findings: Sequence[Finding]) -> Json:
        contents = Contents(self._spool, self._is_timed)
        parts = {
            "findings": contents.findings(findings),
            "requests": contents.records("requests", self._requests),
            "calls": contents.records("calls", self._calls),
            "states": contents.records("states", self._states),
        }
        counts = len(findings), self._requests.count, self._calls.count, self._states.count
        omissions = [
            f"This page holds {len(parts[name]):,} of the {count:,} {name}: {_WHAT_IS_KEPT[name]}."
            for name, count in zip(parts, counts, strict=True)
            if len(parts[name]) < count
        ]
        if omissions:
            omissions[-1] += " The plots cover everything, as does ts-wire inspect --trace."
        if not self._is_timed:
            omissions.append("The capture lacks times, so the timeline counts messages.")
        return {
            "title": self._title,
            "dialect": " and ".join(_DIALECT_NAMES.get(d, d) for d in sorted(self._dialects)),
            "is_timed": self._is_timed,
            "began": self._began if self._is_timed and self._began >= _EARLIEST_DATE else None,
            "start": self._start if self._is_timed else 1,
            "end": self._end if self._is_timed else max(self._spool.count, 1),
            "message_count": self._spool.count,
            "request_count": self._requests.count,
            "percentiles": self._stats.percentiles() if self._is_timed else {},
            "omissions": omissions,
            "lanes": sorted(self._lanes),
            **parts,
            "tokens": self._tokens.to_json(),
            "first_token": self._first_token.to_json(),
            "usual_gap": self._usual_gap.to_json(),
            "longest_gap": self._longest_gap.to_json(),
            "messages": contents.messages(*parts.values()),
        }


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
