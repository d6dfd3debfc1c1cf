"""Follows a timeline, and writes its page at the end.

The page is assets/page.html with its style, its scripts and the data filled in. The scripts draw
everything from that data.
"""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any, TextIO

from ts_wire.capture.dialects.decoding import PICKLE, UNREADABLE
from ts_wire.capture.display.page import selection
from ts_wire.capture.display.page.contents import Contents, Json, script_text
from ts_wire.capture.display.page.series import Plots
from ts_wire.capture.display.page.spool import Spool
from ts_wire.capture.display.spans import span_of
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.frontends.stats import RequestStats
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, Record, RequestRecord, StateRecord
from ts_wire.observer.status import Health
from ts_wire.wording import printable

_SCRIPTS = "common items drawing lanes plots details search table navigation address main"
_DIALECT_NAMES = {"tokenspeed": "TokenSpeed", "vllm": "vLLM"}
_SAID_BY_EVERY_DIALECT = ("Abort", "EngineDead", UNREADABLE, PICKLE)
_MOST_LANES = 1024
# In Unix seconds. A smaller time is no date, and a larger one is no time at all.
_EARLIEST_DATE, _LATEST_TIME = 1e9, 1e11
_PARTS = {RequestRecord: "requests", CallRecord: "calls", StateRecord: "states"}


class PageWriter:
    def __init__(self, file: TextIO, title: str, spool: Spool) -> None:
        self._file, self._title, self._spool = file, title, spool
        self._shortlists: dict[type, selection.Shortlist[Any]] = {
            RequestRecord: selection.of_requests(),
            CallRecord: selection.of_calls(),
            StateRecord: selection.of_states(),
        }
        self._stats, self._plots = RequestStats(), Plots()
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
        if entry.elapsed is None or not self._is_timed:
            return
        if entry.index == 1:
            self._began = entry.message.time or 0.0
        self._start, self._end = min(self._start, entry.elapsed), max(self._end, entry.elapsed)
        if tokens := entry.tokens:
            self._plots.tokens.add(entry.elapsed, tokens)

    def record(self, record: Record) -> None:
        self._add_lane(record.frontend, record.engine)
        # A recording may go on long after its last message, and that silence is worth seeing.
        end = span_of(record, True, 0)[1]
        self._end = max(self._end, end) if end < _LATEST_TIME else self._end
        key = self._spool.add_record(record)
        self._shortlists[type(record)].add(key, record)
        if isinstance(record, RequestRecord):
            self._stats.add(record)
            if self._is_timed:
                self._plots.add_waits(key, record)

    def finish(self, findings: Sequence[Finding], health: Health) -> None:
        assets = resources.files(__package__) / "assets"
        template, style = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css"))
        script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())
        # The browser runs nothing but these two, and fetches nothing, whatever the data holds.
        policy = (
            "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
            f"script-src {_hash_source(script)}; style-src {_hash_source(style)}"
        )
        ending = {"state": health.state, "text": printable(health.text), "is_well": health.is_well}
        data = script_text({**self._data(findings), "ending": ending})
        page = Template(template).substitute(policy=policy, style=style, script=script, data=data)
        self._file.write(page)

    def _add_lane(self, frontend: int | None, engine: int | None) -> None:
        if frontend is not None and engine is not None and len(self._lanes) < _MOST_LANES:
            self._lanes.add((frontend, engine))

    def _data(self, findings: Sequence[Finding]) -> Json:
        contents = Contents(self._spool, self._is_timed)
        named = selection.named_by(findings, self._spool.records())
        parts = {"findings": contents.findings(findings, named)}
        omissions = []
        if len(parts["findings"]) < len(findings):
            omissions.append(f"{_share(len(parts['findings']), len(findings))} findings")
        for kind, part in _PARTS.items():
            shortlist = self._shortlists[kind]
            first = [key for each in named for key, its_kind in each.items() if its_kind is kind]
            dots = self._plots.keys_of_dots() if kind is RequestRecord else []
            parts[part] = contents.records(part, first + shortlist.keys(*dots))
            if len(parts[part]) < shortlist.count:
                omissions.append(self._what_is_kept(kind, parts[part], set(first)))
        if omissions:
            omissions = [
                f"This page holds {'; '.join(omissions)}. It keeps the worst first, then an even "
                "sample. The plots cover everything, as does ts-wire inspect --trace."
            ]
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
            "request_count": self._shortlists[RequestRecord].count,
            "percentiles": self._stats.percentiles() if self._is_timed else {},
            "omissions": omissions,
            "lanes": sorted(self._lanes),
            **parts,
            **self._plots.to_json(),
            "left_out_ids": contents.short_ids(
                self._plots.keys() - {request["key"] for request in parts["requests"]}
            ),
            "messages": contents.messages(*parts.values()),
        }

    def _what_is_kept(self, kind: type, kept: Sequence[Json], named: set[int]) -> str:
        shortlist, keys = self._shortlists[kind], [each["key"] for each in kept]
        records = list(map(self._spool.record, keys))
        shares = []
        if named:
            shares.append(f"{_share(len(named.intersection(keys)), len(named))} that findings name")
        shares += (
            f"{_share(sum(map(has, records)), shortlist.counts[group])} {group}"
            for group, has in shortlist.groups.items()
            if shortlist.counts[group]
        )
        text = f"{_share(len(kept), shortlist.count)} {_PARTS[kind]}"
        return f"{text} ({', '.join(shares)})" if shares else text


def _share(kept: int, count: int) -> str:
    return f"{kept:,} of the {count:,}"


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
