"""Follows generate requests until they end, and says what held those that do not."""

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ts_wire.messages.control_families import SHORT_TIMEOUT
from ts_wire.observer.engines import Ending, Engines, Trouble
from ts_wire.observer.events import Entry
from ts_wire.observer.exchanges import cause_text
from ts_wire.observer.findings import MOST_OF_A_RULE, Findings
from ts_wire.observer.holds import Holds
from ts_wire.observer.meanings import Rows, reason_name
from ts_wire.observer.progress import Progress
from ts_wire.observer.records import Observer, RequestRecord
from ts_wire.observer.referee import Cause
from ts_wire.observer.referee.tally import ROWS_AFTER_ABORT
from ts_wire.observer.weights import Weights
from ts_wire.text import counted
from ts_wire.wording import duration_text, requests_text, value_text

_MOST_RUNNING = 200_000
_MOST_ENDED = 20_000
# When a capture is cut short: how many seconds a silent or paused engine may keep a request.
_PATIENCE = 10.0


class Wishes(NamedTuple):
    """What the timeline's user has asked for."""

    engines: int | None
    observe: Observer | None
    detokenize: Callable[[Sequence[int]], str] | None


class Request:
    """`index` and `elapsed` are those of its own message or, unless `is_whole`, its first output.

    Attributes:
        heard_at: The time of its latest message.
        swap: The index of a load that changed the weights under it.
        outputs_at_swap: How many outputs it had by then.
    """

    __slots__ = (
        *("index", "elapsed", "tag", "lane", "engine", "is_whole", "is_faulty"),
        *("heard_at", "outputs", "swap", "outputs_at_swap", "progress"),
    )

    def __init__(self, entry: Entry, lane: Hashable) -> None:
        self.index, self.tag, self.lane, self.engine = entry.index, entry.tag, lane, entry.engine
        self.elapsed = self.heard_at = entry.elapsed
        self.is_whole, self.is_faulty = True, False
        self.outputs = self.swap = self.outputs_at_swap = 0
        self.progress: Progress | None = None

    @property
    def may_be_aborted(self) -> bool:
        """A few outputs cross an abort, which may have come just before the capture."""
        return not self.is_whole and self.outputs <= ROWS_AFTER_ABORT


class Requests:
    """`orphans` holds outputs without a request, which a partial capture would explain."""

    def __init__(
        self,
        frontend: int,
        wishes: Wishes,
        engines: Engines,
        holds: Holds,
        weights: Weights,
        findings: Findings,
    ) -> None:
        self.orphans = Findings()
        self.running: dict[str, Request] = {}
        self.frontend, self.wishes, self.findings = frontend, wishes, findings
        self.engines, self.holds, self.weights = engines, holds, weights
        # Two generations, so that the most recent are remembered in bounded memory.
        self._ended: set[str] = set()
        self._ended_earlier: set[str] = set()
        self._forgotten = 0

    def start(
        self, entry: Entry, rid: str, prompt: Sequence[int] | None, lane: Hashable
    ) -> Request:
        if rid in self.running:
            self.end(entry, rid, "replaced")
        request = self.running[rid] = Request(entry, lane)
        if self.wishes.observe is not None:
            keeps_tokens = self.wishes.detokenize is not None
            progress = request.progress = Progress(entry.index, entry.elapsed, keeps_tokens)
            if prompt is not None:
                progress.prompt_tokens = len(prompt)
                progress.prompt_ids = prompt if keeps_tokens else ()
        if len(self.running) > _MOST_RUNNING:
            self._forget_oldest(entry)
        return request

    def output(self, entry: Entry, rows: Rows, lane: Hashable) -> None:
        running, batch, now = self.running, rows.batch, entry.elapsed
        if self.wishes.observe is not None:
            self._note_progress(entry, rows, lane)
        for rid in batch.rids or ():
            request = running.get(rid) or self._adopt(entry, rid, lane)
            if request is not None:
                request.outputs += 1
                request.heard_at = now
                request.engine = entry.engine
        if any(batch.finished_reasons):
            for rid, reason in zip(batch.rids or (), batch.finished_reasons, strict=False):
                if reason and rid in running:
                    self._finish(entry, rid, running[rid], reason, batch)

    def end(self, entry: Entry, rid: str, ending: str) -> None:
        request = self.running.pop(rid, None)
        if len(self._ended) >= _MOST_ENDED:
            self._ended_earlier, self._ended = self._ended, set()
        self._ended.add(rid)
        if request is None:
            return
        if request.swap and request.outputs > request.outputs_at_swap and ending != "abort":
            text = f"request {value_text(rid)} has tokens from before and after the load"
            text += f" #{request.swap}, so from two versions of the weights"
            self.findings.about(request, "mixed-weights", text, False, rid, [request.swap])
        if self.wishes.observe is not None:
            self.wishes.observe(self._record(rid, request, ending, entry.index, entry.elapsed))

    def on_engine(self, engine: int | None) -> list[tuple[str, Request]]:
        """Return the requests that are known to be with an engine; for None, all."""
        return [each for each in self.running.items() if engine in (None, self._engine_of(each[1]))]

    def trouble_of(self, request: Request) -> Trouble | None:
        """Return what may have ended a request unseen, or killed it."""
        heard_at = request.heard_at if request.outputs else None
        return self.engines.trouble_after(request.index, self._engine_of(request), heard_at)

    def lose(self, entry: Entry, trouble: Trouble) -> None:
        """End the requests of an engine that has died."""
        for rid, request in self.on_engine(trouble.engine):
            first = self.trouble_of(request) or trouble
            request.is_faulty = not (first.is_gap or request.may_be_aborted)
            self._report(self.findings, rid, request, first.text, request.is_faulty, first.index)
            self.end(entry, rid, "lost")

    def unfinished(self, ending: Ending) -> Iterator[RequestRecord]:
        for rid, request in self.running.items():
            if request.progress is not None:
                twin = copy.copy(request)
                twin.progress = copy.copy(request.progress)
                twin.progress.stalls = list(request.progress.stalls)
                yield self._record(rid, twin, "unfinished", None, ending.time)

    def conclude(
        self,
        findings: Findings,
        ending: Ending,
        holder: Callable[[str], Cause | None],
        explained: Collection[str],
    ) -> None:
        """Report the requests that are still running, but for those that a fault has named."""
        under_way = []
        for rid, request in self.running.items():
            trouble, cause = self.trouble_of(request), holder(rid)
            is_unexplained = cause is None and trouble is None
            if (
                rid in explained
                or request.may_be_aborted
                or (is_unexplained and not request.is_whole)
            ):
                continue
            if trouble is not None and not trouble.is_gap:
                self._report(findings, rid, request, trouble.text, True, trouble.index)
            elif self._is_under_way(request, cause, ending):
                under_way.append(rid)
            elif trouble is not None or ending.has_hidden_gaps:
                self._report(findings, rid, request, "the capture may have missed its end", False)
            elif cause is not None:
                self._report(findings, rid, request, cause_text(cause), True, cause.since)
            else:
                self._report(findings, rid, request, self._silence(request, ending), True)
        findings.count_more("unfinished-request", True, self._forgotten)
        if under_way:
            cause = holder(under_way[0])
            text = f"the capture ends with {requests_text(under_way)} under way"
            text += f"; {cause_text(cause)}" if cause else ""
            findings.about(self.running[under_way[0]], "under-way", text, is_fault=False)

    def _is_under_way(self, request: Request, cause: Cause | None, ending: Ending) -> bool:
        """Return whether a healthy engine might not have ended a request by the capture's end."""
        waited = ending.since(request.heard_at)
        if waited is None or not self.engines.is_cut_short(ending):
            return False
        heard = self.engines.last_heard(self._engine_of(request))
        quiet = ending.since(heard.elapsed) if heard else None
        if quiet is not None and quiet < _PATIENCE:
            return waited < (SHORT_TIMEOUT if cause is None else _PATIENCE)
        return ending.is_stopped and waited < _PATIENCE

    def _silence(self, request: Request, ending: Ending) -> str:
        heard = self.engines.last_heard(self._engine_of(request))
        quiet = ending.since(heard.elapsed) if heard else None
        if heard is None or quiet is None or quiet < _PATIENCE:
            return ""
        return f"its engine has been silent for {duration_text(quiet)}, since #{heard.index}"

    def _report(
        self,
        findings: Findings,
        rid: str,
        request: Request,
        cause: str,
        is_fault: bool,
        since: int | None = None,
    ) -> None:
        progress = counted(request.outputs, "output") if request.outputs else "no output"
        text = f"request {value_text(rid)} neither finished nor was aborted: {progress}"
        text += f"; {cause}" if cause else ""
        findings.about(request, "unfinished-request", text, is_fault, rid, [since])

    def _engine_of(self, request: Request) -> int | None:
        return self.engines.engine_of(request.lane) if request.engine is None else request.engine

    def _finish(self, entry: Entry, rid: str, request: Request, reason: Any, batch: Any) -> None:
        name = reason if type(reason) is str else reason_name(reason)
        self.end(entry, rid, name)
        if name in ("abort", "error"):
            verb = "aborted" if name == "abort" else "failed"
            text = f"the engine {verb} request {value_text(rid)}{_why(batch, rid, reason)}"
            self.findings.about(entry, "request-aborted", text, is_fault=False, rid=rid)
        if not request.is_whole:
            return
        latency = None
        if request.elapsed is not None and entry.elapsed is not None:
            latency = entry.elapsed - request.elapsed
            if not isinstance(entry.timings, list):
                entry.timings = []
            entry.timings.append((request.tag, latency))
        if entry.reply_to is None:
            entry.reply_to, entry.latency = request.index, latency

    def _adopt(self, entry: Entry, rid: str, lane: Hashable) -> Request | None:
        """Follow a request from its output. Rows after an end are the referee's to judge."""
        if rid in self._ended or rid in self._ended_earlier:
            return None
        if not self.engines.joined_late:
            text = f"{entry.tag}: an output for the unknown request {value_text(rid)}"
            self.orphans.about(entry, "unknown-request", text, rid=rid)
        request = self.start(entry, rid, None, lane)
        request.is_whole = False
        return request

    def _note_progress(self, entry: Entry, rows: Rows, lane: Hashable) -> None:
        batch, holds, now = rows.batch, self.holds, entry.elapsed
        load = self.weights.loaded.get(entry.engine)
        version = rows.weight_version or (load.label if load else None)
        prompts = iter(batch.prompt_tokens)
        for rid, tokens in zip(batch.rids or (), batch.output_ids or (), strict=False):
            prompt = next(prompts, 0)
            request = self.running.get(rid) or self._adopt(entry, rid, lane)
            if request is None or (progress := request.progress) is None:
                continue
            was_held = holds.current or holds.last_index > progress.index
            during = holds.during(request.lane, progress.index, now) if was_held else ()
            progress.add(entry.index, now, tokens, version, during)
            if progress.prompt_tokens is None and prompt:
                progress.prompt_tokens = prompt

    def _record(
        self, rid: str, request: Request, ending: str, index: int | None, now: float | None
    ) -> RequestRecord:
        progress, start, detokenize = request.progress, request.elapsed, self.wishes.detokenize
        assert progress is not None
        if index != progress.index:
            progress.wait(now, 0, self.holds.during(request.lane, progress.index, now))
        first = progress.first_token_at if request.is_whole else None
        return RequestRecord(
            rid=rid,
            frontend=self.frontend,
            engine=self._engine_of(request),
            index=request.index,
            last_index=index or progress.index,
            is_whole=request.is_whole,
            start=start,
            duration=None if start is None or now is None else now - start,
            prompt_tokens=progress.prompt_tokens,
            tokens=progress.tokens,
            first_token=None if start is None or first is None else first - start,
            usual_gap=progress.gaps.quantile(0.5) if progress.gaps.count else None,
            longest_gap=progress.longest_gap,
            paused=None if start is None else progress.paused,
            stalls=progress.stalls,
            weight_versions=list(progress.versions),
            ending=ending,
            is_faulty=request.is_faulty,
            prompt=detokenize(progress.prompt_ids) if detokenize and request.is_whole else None,
            output=detokenize(progress.output_ids or ()) if detokenize else None,
        )

    def _forget_oldest(self, entry: Entry) -> None:
        """Keep the first few to name them, and the newer half to follow them."""
        for rid in list(islice(self.running, MOST_OF_A_RULE, _MOST_RUNNING // 2)):
            self._forgotten += self.running[rid].is_whole
            self.end(entry, rid, "unfinished")


def _why(batch: Any, rid: str, reason: object) -> str:
    details = getattr(batch, "finish_reason_details", None)
    if details and len(details) <= 1024:
        reason = dict(zip(batch.rids, details, strict=False)).get(rid)
    said = reason.get("message") if isinstance(reason, dict) else None
    return f": {value_text(said, 200)}" if said else ""
