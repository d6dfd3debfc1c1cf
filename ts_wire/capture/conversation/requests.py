"""Follows generate requests until they finish or are aborted."""

from itertools import islice, zip_longest
from typing import Any

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.display.wording import value_text
from ts_wire.capture.findings import MOST_OF_A_RULE, Findings
from ts_wire.text import counted

_MOST_RUNNING = 200_000
_MOST_ENDED = 20_000
_ABORTED, _FINISHED, _UNKNOWN = "aborted", "finished", "unknown"


class _Request:
    __slots__ = ("index", "outputs", "tag", "time")

    def __init__(self, entry: Entry) -> None:
        self.index, self.time, self.tag = entry.index, entry.message.time, entry.tag
        self.outputs = 0


class Requests:
    """`orphans` holds outputs without a request, which a partial capture would explain."""

    def __init__(self) -> None:
        self.orphans = Findings()
        self._findings = Findings()
        self._running: dict[str, _Request] = {}
        # Two generations, so that the most recent are remembered in bounded memory.
        self._ended: dict[str, str] = {}
        self._ended_earlier: dict[str, str] = {}
        self._forgotten = 0

    def start(self, entry: Entry) -> None:
        rid = getattr(entry.value, "rid", None)
        for each in (rid,) if type(rid) is str else entry.rids:
            self._running[each] = _Request(entry)
        if len(self._running) > _MOST_RUNNING:
            self._forget_oldest()

    def abort(self, entry: Entry) -> None:
        everything = getattr(entry.value, "abort_all", False) is True
        for rid in list(self._running) if everything else entry.rids:
            self._running.pop(rid, None)
            self._end(rid, _ABORTED)

    def output(self, entry: Entry, rids: list[str], reasons: list[Any]) -> None:
        running = self._running
        for rid, reason in zip_longest(rids, reasons):
            request = running.get(rid)
            if request is None:
                if rid is not None:
                    self._stray(entry, rid)
            elif reason:
                self._finish(entry, rid, reason)
            else:
                request.outputs += 1

    def conclude(self, findings: Findings) -> None:
        findings.absorb(self._findings)
        for rid, request in islice(self._running.items(), MOST_OF_A_RULE):
            progress = counted(request.outputs, "output") if request.outputs else "no output"
            text = f"request {value_text(rid)} neither finished nor was aborted: {progress}"
            findings.fault("unfinished-request", text, request.index)
        unlisted = max(0, len(self._running) - MOST_OF_A_RULE) + self._forgotten
        findings.count_more("unfinished-request", True, unlisted)

    def _finish(self, entry: Entry, rid: str, reason: object) -> None:
        request = self._running.pop(rid)
        self._end(rid, _FINISHED)
        latency = None
        if request.time is not None and entry.message.time is not None:
            latency = entry.message.time - request.time
            if not isinstance(entry.timings, list):
                entry.timings = []
            entry.timings.append((request.tag, latency))
        if entry.reply_to is None:
            entry.reply_to, entry.latency = request.index, latency
        if (reason.get("type") if isinstance(reason, dict) else reason) == "abort":
            text = f"the engine aborted request {value_text(rid)}{_why(entry, rid, reason)}"
            self._findings.remark("request-aborted", text, entry.index)

    def _stray(self, entry: Entry, rid: str) -> None:
        # Outputs that were under way cross an abort, and a detokeniser repeats the last one.
        state = self._ended.get(rid) or self._ended_earlier.get(rid)
        if state in (_ABORTED, _UNKNOWN) or (state and entry.tag == "BatchStrOut"):
            return
        text = f"{entry.tag}: an output for the unknown request {value_text(rid)}"
        if state is None:
            self.orphans.fault("unknown-request", text, entry.index)
        else:
            self._findings.fault("unknown-request", f"{text}, which had finished", entry.index)
        self._end(rid, _UNKNOWN)

    def _end(self, rid: str, state: str) -> None:
        if len(self._ended) >= _MOST_ENDED:
            self._ended_earlier, self._ended = self._ended, {}
        self._ended[rid] = state

    def _forget_oldest(self) -> None:
        """Keep the first few to name them, and the newer half to follow them."""
        for rid in list(islice(self._running, MOST_OF_A_RULE, _MOST_RUNNING // 2)):
            del self._running[rid]
            self._forgotten += 1


def _why(entry: Entry, rid: str, reason: object) -> str:
    details = list_in(entry.value, "finish_reason_details")
    if details and len(details) <= 1024:
        reason = dict(zip(list_in(entry.value, "rids"), details, strict=False)).get(rid)
    said = reason.get("message") if isinstance(reason, dict) else None
    return f": {value_text(said, 200)}" if said else ""
