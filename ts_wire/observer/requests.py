"""Follows requests until they end, and judges their rows.

Nearly all rows are healthy, so `output` passes those with a few comparisons, and only the others
get a closer look. After a gap, or for a request that began unseen, only what the rows themselves
show is judged.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from math import inf
from typing import Any

from ts_wire.observer.breaches import Breach
from ts_wire.observer.engines import Engines, ObservedEngine, Trouble
from ts_wire.observer.events import Event
from ts_wire.observer.findings import MOST_OF_A_RULE
from ts_wire.observer.meanings import Jobs, Rows, reason_name
from ts_wire.observer.records import RequestRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.request import UNSEEN_JOB, ObservedRequest, Row
from ts_wire.observer.state import Delivery, ObservedState
from ts_wire.observer.timings import Timings
from ts_wire.rules import states
from ts_wire.text import quoted
from ts_wire.wording import value_text

_MOST_RUNNING = 200_000
_MOST_ENDED = 20_000


class Requests:
    """The requests of one frontend, in bounded memory.

    Attributes:
        epoch: How many gaps there have been, in which rows may be missing.
        last_begun: The number of the latest request that has had an output.
        forgotten: How many unfinished requests were dropped to make room.
    """

    def __init__(self, reporter: Reporter, engines: Engines) -> None:
        self.running: dict[str, ObservedRequest] = {}
        self.epoch = self.forgotten = self.last_begun = 0
        self._reporter, self._engines = reporter, engines
        self._keeps_timings = reporter.policy.observe is not None
        # Two generations, so that the most recent are remembered in bounded memory.
        self._ended: dict[str, ObservedRequest] = {}
        self._ended_earlier: dict[str, ObservedRequest] = {}

    def submit(self, event: Event, jobs: Jobs, engine: ObservedEngine) -> None:
        for job in jobs.requests:
            for rid in (job.rid,) if type(job.rid) is str else job.rid or ():
                request = ObservedRequest(rid, event, engine, self.epoch, job)
                twin = self.running.get(rid) or self._ended.get(rid) or self._ended_earlier.get(rid)
                if jobs.is_open_ended or not jobs.owes_output:
                    self._take_piece(event, request, job, jobs.owes_output)
                    continue
                if twin is not None or rid is not job.rid:
                    self._share_id(event, request, twin)
                self._start(event, request, job)

    def abort(
        self, event: Event, rids: Iterable[str] | None, before: Callable[[ObservedRequest], None]
    ) -> None:
        for rid in list(self.running) if rids is None else rids:
            if (request := self.running.get(rid)) is not None:
                before(request)
                request.aborted_at = event.index
                self.end(event, request, "cancelled")
            elif rid not in self._ended and rid not in self._ended_earlier:
                # It began before the capture. Its last rows may still come.
                request = ObservedRequest(rid, event, self._engines.pool, self.epoch)
                request.aborted_at = event.index
                self._remember(request)

    def output(self, event: Event, rows: Rows, engine: ObservedEngine) -> None:
        """Take a batch of either link. One with ragged tokens or reasons counts as a gap."""
        batch = rows.batch
        rids, tokens, reasons = batch.rids or (), batch.output_ids or (), batch.finished_reasons
        prompts, counts, cached = batch.prompt_tokens, batch.completion_tokens, batch.cached_tokens
        values, ids = batch.output_token_logprobs_val, batch.output_token_logprobs_idx
        size = len(rids)
        is_ragged = not size == len(tokens) == len(reasons)
        if is_ragged:
            self.epoch += 1
            tokens, reasons = chain(tokens, repeat([])), chain(reasons, repeat(""))
        if not size == len(prompts) == len(counts) == len(cached):
            prompts, counts, cached = _or_zeros(size, prompts, counts, cached)
        if not size == len(values) == len(ids):
            # A column that is filled only for some requests does not say for which.
            values = ids = repeat(None if values or ids else [])
        running, epoch, state = self.running, self.epoch, engine.state
        index, now, received = event.index, event.elapsed, 0
        is_open = state.silenced_by is None and state.drain is None
        columns = zip(rids, tokens, reasons, prompts, counts, cached, values, ids)  # noqa: B905
        for rid, new, reason, prompt, count, reused, scores, scored in columns:
            request = running.get(rid)
            if request is None or request.engine is not engine:
                request = self._claim(event, rid, request, engine)
                if request is None:
                    continue
            if not request.outputs:
                self._begin(event, request, reused)
            request.outputs += 1
            request.heard_at = now
            added = len(new)
            total = request.count + added
            received += added
            is_plain = (
                is_open
                and request.is_plain
                and request.row_epoch == epoch
                and (count == total + request.skew or not count)
                and total <= request.most
                and prompt == request.prompt
                and 0 <= reused <= prompt
                and (not reason or (reason_name(reason) == "length" and not request.skew))
                and (
                    scored == new and len(scores) == added and sum(scores) < inf
                    if scores
                    else not (scored or request.wants_logprobs)
                )
            )
            for token in new:
                if token < 0 or token in request.stops:
                    is_plain = False
            if is_plain:
                if state.read_up_to < request.index and state.is_one_rank:
                    state.read_up_to = request.index
                request.count = total
            elif not is_ragged:
                row = Row(new, reason, prompt, count, reused, scores, scored)
                self._look_closer(index, request, row)
            request.last_row = index
            if request.timings is not None:
                version = rows.weight_version or engine.weights.version
                request.timings.add(index, now, new, prompt, version, state.likely)
            if reason:
                self._finish(event, request, reason, batch)
        engine.tokens += received
        if is_ragged:
            self.epoch += 1

    def end(self, event: Event, request: ObservedRequest, ending: str) -> None:
        rid = request.rid
        del self.running[rid], request.engine.requests[rid]
        self._remember(request)
        if request.swap and request.outputs > request.outputs_at_swap and ending != "abort":
            text = f"request {value_text(rid)} has tokens from before and after the load"
            text += f" #{request.swap}, so from two versions of the weights"
            self._reporter.findings.about(
                request, "mixed-weights", text, False, rid, [request.swap]
            )
        if request.timings is not None:
            timings, request.timings = request.timings, None
            self._reporter.record(
                self._record(request, timings, ending, event.index, event.elapsed)
            )

    def on(self, engine: ObservedEngine) -> list[ObservedRequest]:
        """Return the requests that are known to be with an engine; for the pool, all."""
        return list((self.running if engine is self._engines.pool else engine.requests).values())

    def admitted(self, state: ObservedState) -> list[ObservedRequest]:
        """Return the requests that run, as opposed to those that a pause holds back."""
        closed_since = state.likely.closed_since or inf
        return [
            each
            for each in self.running.values()
            if each.engine.state is state and (each.count or each.index < closed_since)
        ]

    def trouble_of(self, request: ObservedRequest) -> Trouble | None:
        """Return what may have ended a request unseen, or killed it."""
        heard_at = request.heard_at if request.outputs else None
        return self._engines.trouble_after(request.index, request.engine.key, heard_at)

    def judge_drain(self, drain: Delivery, index: int) -> None:
        """Take the last reply to a pause or release that has surely drained."""
        name = "release" if isinstance(drain.operation, states.Release) else "pause"
        for request in self.admitted(drain.state):
            is_sure = request.is_whole and not request.is_shared and request.epoch == self.epoch
            if is_sure and request.count:
                text = f"it was still running when the {name} was answered"
                self._blame(request, "early-pause-reply", text, index, drain.index)
                return
        if drain.intruder is not None:
            rid, row = drain.intruder
            text = f"request {quoted(rid)}: it came after the {name}, and ran instead of being held"
            self._reporter.breach(
                Breach("tokens-while-paused", text, row, (drain.index, index), rid)
            )

    def unfinished(self, now: float | None) -> Iterator[RequestRecord]:
        for request in self.running.values():
            if request.timings is not None:
                twin = copy.copy(request.timings)
                twin.stalls = list(twin.stalls)
                yield self._record(request, twin, "unfinished", None, now)

    def _share_id(
        self, event: Event, request: ObservedRequest, twin: ObservedRequest | None
    ) -> None:
        rid = request.rid
        request.is_shared = True
        if twin is not None and rid in self.running:
            if twin.engine.state is request.engine.state and twin.epoch == self.epoch:
                text = f"request {quoted(rid)} was sent again while it was running"
                breach = Breach("duplicate-id", text, event.index, (twin.index,), rid, True)
                twin.is_faulty |= self._reporter.breach(breach)
            self.end(event, twin, "replaced")
        elif twin is not None:
            # Rows of an aborted request may still be on their way.
            request.is_shared = twin.is_shared or twin.aborted_at > twin.engine.state.read_up_to
        request.is_plain = not request.is_shared

    def _take_piece(self, event: Event, request: ObservedRequest, job: Any, is_owed: bool) -> None:
        """Take a request whose rows cannot be told from those of others with its id."""
        own = self.running.get(request.rid, request)
        own.is_shared, own.is_plain = True, False
        if own is request and is_owed:
            self._start(event, request, job)
        elif own is request:
            self._remember(request)

    def _begin(self, event: Event, request: ObservedRequest, cached_tokens: int) -> None:
        if request.is_whole:
            if request.index > self.last_begun:
                self.last_begun = request.index
            if (weights := request.engine.weights).unflushed or weights.discarded_by:
                weights.serve(self._reporter.findings, event, request, cached_tokens)

    def _start(self, event: Event, request: ObservedRequest, job: Any) -> None:
        self.running[request.rid] = request.engine.requests[request.rid] = request
        if self._keeps_timings:
            keeps_tokens = self._reporter.policy.detokenize is not None
            request.timings = Timings(event.index, event.elapsed, job.input_ids, keeps_tokens)
        if len(self.running) > _MOST_RUNNING:
            # Keep the first few to name them, and the newer half to follow them.
            for oldest in list(islice(self.running.values(), MOST_OF_A_RULE, _MOST_RUNNING // 2)):
                self.forgotten += oldest.is_whole
                oldest.is_shared = True
                self.end(event, oldest, "unfinished")

    def _remember(self, request: ObservedRequest) -> None:
        request.params = None
        if len(self._ended) >= _MOST_ENDED:
            self._ended_earlier, self._ended = self._ended, {}
        self._ended[request.rid] = request

    def _claim(
        self, event: Event, rid: str, request: ObservedRequest | None, engine: ObservedEngine
    ) -> ObservedRequest | None:
        """Return the request of a row, unless it has ended. From now on it is with this engine."""
        if request is not None:
            if request.engine.number is None and engine.number is not None:
                engine.take(request)
            # The short way goes by the state of the engine that the batch names.
            request.is_plain &= request.engine.state is engine.state
            return request
        if (ended := self._ended.get(rid) or self._ended_earlier.get(rid)) is not None:
            is_sure = not ended.is_shared and ended.epoch == self.epoch
            if is_sure and (complaint := ended.late_row(event.elapsed)):
                self._blame(ended, *complaint, event.index, ended.aborted_at)
            return None
        if not self._engines.joined_late:
            text = f"{event.tag}: an output for the unknown request {value_text(rid)}"
            self._reporter.breach(Breach("unknown-request", text, event.index, rid=rid))
        request = ObservedRequest(rid, event, engine, self.epoch)
        self._start(event, request, UNSEEN_JOB)
        return request

    def _look_closer(self, index: int, request: ObservedRequest, row: Row) -> None:
        for rule, text in request.add(row, self.epoch, self._reporter.revision):
            self._blame(request, rule, text, index)
        request.is_plain = not (request.stop_position or request.is_shared)
        if not request.is_whole or request.is_shared:
            return
        state = request.engine.state
        if state.is_one_rank:
            state.read_up_to = max(state.read_up_to, request.index)
        if not row.tokens or reason_name(row.reason) == "abort":
            return
        if state.drain is not None and state.drain.index < request.index:
            state.drain.intruder = state.drain.intruder or (request.rid, index)
        if state.silenced_by and (complaint := request.broken_silence(state.silenced_by[0])):
            self._blame(request, *complaint, index, *state.silenced_by)

    def _blame(
        self, request: ObservedRequest, rule: str, text: str, index: int, *more: int
    ) -> None:
        """Report a rule once for each request."""
        if rule not in request.blamed:
            request.blamed += (rule,)
            evidence = tuple(sorted({request.index, request.last_row, *more} - {0, index}))
            text = f"request {quoted(request.rid)}: {text}"
            breach = Breach(rule, text, index, evidence, request.rid)
            request.is_faulty |= self._reporter.breach(breach)

    def _finish(self, event: Event, request: ObservedRequest, reason: Any, batch: Any) -> None:
        name, rid = reason if type(reason) is str else reason_name(reason), request.rid
        if name in ("abort", "error"):
            verb = "aborted" if name == "abort" else "failed"
            text = f"the engine {verb} request {value_text(rid)}{_why(batch, rid, reason)}"
            self._reporter.findings.about(event, "request-aborted", text, is_fault=False, rid=rid)
        self.end(event, request, name)
        if not request.is_whole:
            return
        latency = None
        if request.elapsed is not None and event.elapsed is not None:
            latency = event.elapsed - request.elapsed
            if not isinstance(event.timings, list):
                event.timings = []
            event.timings.append((request.tag, latency))
        if event.reply_to is None:
            event.reply_to, event.latency = request.index, latency

    def _record(
        self,
        request: ObservedRequest,
        timings: Timings,
        ending: str,
        index: int | None,
        now: float | None,
    ) -> RequestRecord:
        start, detokenize = request.elapsed, self._reporter.policy.detokenize
        if index != timings.index:
            timings.wait_in_vain(now, request.engine.state.likely, goes_on=index is None)
        first = timings.first_token_at if request.is_whole else None
        is_placed = request.outputs or request.engine is not self._engines.pool
        return RequestRecord(
            rid=request.rid,
            frontend=self._reporter.frontend,
            engine=request.engine.number if is_placed else None,
            index=request.index,
            last_index=index or timings.index,
            is_whole=request.is_whole,
            start=start,
            duration=None if start is None or now is None else now - start,
            prompt_tokens=timings.prompt_tokens,
            tokens=timings.tokens,
            first_token=None if start is None or first is None else first - start,
            usual_gap=timings.gaps.quantile(0.5) if timings.gaps.count else None,
            longest_gap=timings.longest_gap,
            paused=None if start is None else timings.paused,
            stalls=timings.stalls,
            weight_versions=list(timings.versions),
            ending=ending,
            is_faulty=request.is_faulty,
            prompt=detokenize(timings.prompt_ids) if detokenize and request.is_whole else None,
            output=detokenize(timings.output_ids or ()) if detokenize else None,
        )


def _or_zeros(size: int, *columns: list[int]) -> list[Iterable[int]]:
    """A count of 0 is an absent one."""
    return [column if len(column) == size else repeat(0) for column in columns]


def _why(batch: Any, rid: str, reason: object) -> str:
    details = getattr(batch, "finish_reason_details", None)
    if details and len(details) <= 1024:
        reason = dict(zip(batch.rids, details, strict=False)).get(rid)
    said = reason.get("message") if isinstance(reason, dict) else None
    return f": {value_text(said, 200)}" if said else ""
