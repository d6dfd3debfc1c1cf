"""Writes a timeline as Chrome trace events, which Perfetto opens. Nothing is left out or kept.

Each engine is a process. Its requests, calls and states may overlap, so they are asynchronous
spans, which a viewer stacks in rows by name. Messages and findings are instants.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, TextIO

from ts_wire.capture.display.spans import span_of
from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, Record, RequestRecord
from ts_wire.observer.status import Health

_FINDINGS_PROCESS = 1
_MOST_PROCESSES = 4096
# Without times, messages are this many seconds apart.
_STEP = 0.001


class TraceWriter:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._processes: dict[tuple[int | None, int | None], int] = {}
        self._message_count = self._span_count = 0
        self._end = 0.0
        self._separator = ""
        file.write('{"displayTimeUnit":"ms","traceEvents":[')
        self._name_process(_FINDINGS_PROCESS, "findings")

    def entry(self, entry: Entry) -> None:
        self._message_count = entry.index
        time = entry.index * _STEP if entry.elapsed is None else entry.elapsed
        self._end = max(self._end, time)
        args = {"index": entry.index, "reply_to": entry.reply_to, "tokens": entry.tokens or None}
        process = self._process(entry.frontend, entry.engine)
        self._event("i", "message", entry.tag, time, process, s="t", args=_known(args))

    def record(self, record: Record) -> None:
        is_timed = record.start is not None
        start, end = span_of(record, is_timed, self._message_count)
        if not is_timed:
            start, end = start * _STEP, end * _STEP
        self._end = max(self._end, end)
        args = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        inner: list[tuple[str, float, float, dict[str, Any]]] = []
        if isinstance(record, RequestRecord):
            category = name = "request"
            stalls = args.pop("stalls")
            inner = [
                ("stall", s.start, s.end, {"cause": s.cause, "since": s.since}) for s in stalls
            ]
            if record.first_token and not (stalls and stalls[0].start < start + record.first_token):
                inner.insert(0, ("first token", start, start + record.first_token, {}))
        elif isinstance(record, CallRecord):
            category, name = "call", record.name
            if record.outcome != "ok":
                name += f" {record.outcome}"
        else:
            category, name = "state", record.state
        self._span_count += 1
        process, span = (
            self._process(record.frontend, record.engine),
            {"local": hex(self._span_count)},
        )
        self._event("b", category, name, start, process, id2=span, args=_known(args))
        for inner_name, inner_start, inner_end, inner_args in inner:
            if not 0 <= start <= inner_start <= inner_end < math.inf:
                continue  # The clock jumped, and a span must lie inside its request.
            self._event("b", category, inner_name, inner_start, process, id2=span, args=inner_args)
            self._event("e", category, inner_name, min(inner_end, end), process, id2=span)
        self._event("e", category, name, end, process, id2=span)

    def finish(self, findings: Sequence[Finding], health: Health) -> None:
        for finding in findings:
            time = finding.elapsed
            if time is None:
                time = self._end if finding.index is None else finding.index * _STEP
            category = "fault" if finding.is_fault else "remark"
            args = _known({"text": finding.text, "index": finding.index, "rid": finding.rid})
            name = f"{category}: {finding.rule}"
            self._event("i", category, name, time, _FINDINGS_PROCESS, s="t", args=args)
        ending = f"ending: {health.state}"
        args = {"text": health.text}
        self._event("i", "ending", ending, self._end, _FINDINGS_PROCESS, s="t", args=args)
        self._file.write("\n]}\n")

    def _process(self, frontend: int | None, engine: int | None) -> int:
        if len(self._processes) >= _MOST_PROCESSES and (frontend, engine) not in self._processes:
            frontend = engine = None
        process = self._processes.get((frontend, engine))
        if process is None:
            process = _FINDINGS_PROCESS + 1 + len(self._processes)
            self._processes[frontend, engine] = process
            name = "all engines" if engine is None else f"engine {engine}"
            self._name_process(
                process, name if frontend is None else f"frontend {frontend}, {name}"
            )
        return process

    def _name_process(self, process: int, name: str) -> None:
        self._event("M", "__metadata", "process_name", 0, process, args={"name": name})
        self._event("M", "__metadata", "thread_name", 0, process, args={"name": "events"})

    def _event(
        self, phase: str, category: str, name: str, seconds: float, process: int, **more: object
    ) -> None:
        microseconds = round(seconds * 1e6, 3)
        event = {"ph": phase, "cat": category, "name": name, "pid": process, "tid": process}
        event |= {"ts": microseconds if 0 <= microseconds < math.inf else 0, **more}
        self._file.write(f"{self._separator}\n{_encode(event)}")
        self._separator = ","


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _known(args: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity and no NaN."""
    return {
        name: value
        for name, value in args.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }
