"""Sends any frames to an engine, reads all that comes back, and tells the referee of both.

Nothing runs in the background: outputs are read only inside `wait`. A wait ends badly after a
stretch of *silence*, not after a fixed time, so that a slow engine is fine as long as it gets on.

What is sent is decoded again to learn what the engine now owes. After a message that engines may
read in different ways, such as a damaged one, the exchange is *in doubt*: it cannot tell which
replies are surplus or what state the engine is in, and claims neither until the doubt is lifted.
"""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from ts_wire.capture import CapturedMessage
from ts_wire.capture.message import Sender, Socket
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import Abort, EngineDead
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.internal import BatchTokenIDOut
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.observer.referee import Breach, Referee
from ts_wire.protocol.methods import METHODS
from ts_wire.protocol.rows import rows_of
from ts_wire.testing.check import reading
from ts_wire.testing.check.calls import Call, Calls, Reply, named_call
from ts_wire.testing.check.jobs import Job
from ts_wire.testing.check.link import Arrival, RawLink
from ts_wire.text import quoted

_LONG_AFTER_SECONDS = 1.0


class HaltError(Exception):
    """The engine has died, or owes something that does not come. The breach is noted."""


class Exchange:
    """One engine's traffic, from when it connects.

    Attributes:
        ranks: How many answer a control request on the internal link, once that is known.
        takes_tagged, takes_calls: Whether it answers control requests, and calls by name.
        transcript: The messages, by their numbers.
        breaches: What the engine has broken since they were last taken.
        is_disturbed: The engine may be paused or asleep.
    """

    def __init__(self, link: RawLink) -> None:
        self.link = link
        self.referee = Referee(self._report)
        self.ranks: int | None = None
        self.takes_tagged, self.takes_calls = not link.is_gateway, False
        self.transcript: dict[int, CapturedMessage] = {}
        self.breaches: list[Breach] = []
        self.jobs: dict[str, Job] = {}
        self.calls = Calls()
        self.count = 0
        self.is_in_doubt = self.is_disturbed = True
        self.is_dead = False
        self._last_sent = 0
        self._last_token_time = 0.0
        # By request id: the number and the time of its abort.
        self._aborted: dict[str, tuple[int, float]] = {}
        self._idle_at = 0
        # None for a connection that several engines share, as they do behind a proxy.
        self._engine_on: dict[int, int | None] = {}
        for index, frames in link.registrations.items():
            self._record(frames, "input", "engine", index)

    def send(self, frames: Sequence[bytes], engine: int | None) -> Job | Call | None:
        """Send a message, and return what the engine owes for it."""
        index = self._last_sent = self._record(frames, "input", "frontend", engine)
        self.link.send(frames, engine)
        request = reading.request_in(frames, self.link.is_gateway)
        if request is None or not reading.is_unmistakable(request, frames):
            self.is_in_doubt = self.is_disturbed = True
            self.referee.gap()
            # The engine may take it for an abort.
            for job in self.jobs.values():
                job.is_owed = False
            if isinstance(request, TokenizedGenerateReqInput):
                self._note_job(index, request, engine).is_owed = False
            elif isinstance(request, Abort):
                self._note_abort(index, request.rids)
        elif isinstance(request, TokenizedGenerateReqInput):
            return self._note_job(index, request, engine)
        elif isinstance(request, Abort):
            self._note_abort(index, request.rids)
        elif isinstance(request, ControlCall) and self.takes_calls:
            call = named_call(index, engine, request)
            if call.request is None and request.method in METHODS:
                # The engine may understand a body that we do not.
                self.is_disturbed = True
                self.referee.gap()
            return self._note(call)
        elif isinstance(request, ControlRequest) and self.takes_tagged:
            key = request.reply_type()
            return self._note(Call(index, engine, request.tag(), key, request, self._ranks()))
        return None

    def abort(self, rid: str, engine: int | None) -> None:
        self.send(reading.frames_of(Abort([rid]), self.link.is_gateway), engine)

    def wait(self, is_done: Callable[[], object], silence: float, *, for_tokens: bool) -> bool:
        """Read outputs until `is_done`, or return False after `silence` seconds.

        Args:
            for_tokens: Count the seconds anew whenever a running request gets a token.

        Raises:
            HaltError: The engine has died.
        """
        start = time.monotonic()
        while not is_done():
            if self.is_dead:
                raise HaltError
            since = max(start, self._last_token_time) if for_tokens else start
            left = since + silence - time.monotonic()
            arrival = self.link.receive(0 if self.link.has_lost_peer else left)
            if arrival is not None:
                self._take(arrival)
            elif self.link.has_lost_peer:
                self._died("the engine died: its connection closed", self._last_sent)
            if left <= 0:
                return bool(is_done())
        return True

    def blame(self, rule: str, text: str, index: int, *evidence: int) -> None:
        self._report(Breach(rule, text, index, tuple(sorted({*evidence} - {index}))))

    def halt(self, rule: str, text: str, index: int, *evidence: int) -> NoReturn:
        self.blame(rule, text, index, *evidence)
        raise HaltError

    def lift_doubt(self) -> None:
        """Note that the engine has dealt with all that was sent, and is running."""
        self.is_in_doubt = self.is_disturbed = False
        self.referee.from_start = True
        self._idle_at = self.count
        self.jobs.clear()
        self.calls.answered.clear()

    def _report(self, breach: Breach) -> None:
        if not breach.by_frontend:
            self.breaches.append(breach)

    def _record(
        self, frames: Sequence[bytes], socket: Socket, sender: Sender, engine: int | None
    ) -> int:
        self.count += 1
        self.transcript[self.count] = CapturedMessage(frames, time.time(), socket, sender, engine)
        return self.count

    def _ranks(self) -> int | None:
        return 1 if self.link.is_gateway else self.ranks

    def _note_job(self, index: int, request: TokenizedGenerateReqInput, engine: int | None) -> Job:
        job = Job(index, engine, request, [time.monotonic()])
        twin = self.jobs.get(job.rid)
        if twin is not None and not (twin.is_over and twin.is_owed):
            twin.is_owed = job.is_owed = False
        # The released engine remembers an abort for an id that it does not know, and applies it to
        # the next job with that id.
        if job.rid in self._aborted:
            job.is_owed = False
        self.jobs[job.rid] = job
        self.referee.job(index, request, engine)
        return job

    def _note_abort(self, index: int, rids: list[str]) -> None:
        self._aborted.update(dict.fromkeys(rids, (index, time.monotonic())))
        self.referee.abort(index, rids)
        for job in filter(None, map(self.jobs.get, rids)):
            job.is_aborted, job.is_owed = True, False

    def _note(self, call: Call) -> Call:
        self.calls.add(call)
        if call.request is not None:
            self.is_disturbed |= isinstance(call.request, reading.STOPPERS)
            is_anonymous = isinstance(call.key, type) and None in self._engine_on.values()
            ranks = None if self.is_in_doubt or is_anonymous else call.ranks
            self.referee.control(call.index, call.request, call.engine, ranks)
        return call

    def _take(self, arrival: Arrival) -> None:
        engine = self._engine_on.get(arrival.connection)
        index = self._record(arrival.frames, "output", "engine", engine)
        try:
            output = reading.output_in(arrival.frames, self.link.is_gateway)
        except DecodeError as error:
            # A newer engine may send more kinds of message.
            if not isinstance(error, UnknownTagError):
                self.blame("undecodable", f"an output does not decode: {error}", index)
                self.referee.gap()
            return
        if isinstance(output, BatchTokenIDOutSlim | BatchTokenIDOut):
            self._take_batch(index, output, arrival.connection)
        elif isinstance(output, ControlOutput | ControlReplySlim):
            self._take_reply(index, output, engine)
        elif isinstance(output, EngineDead):
            self._died("the engine exited (ENGINE_CORE_DEAD)", index)

    def _take_batch(
        self, index: int, batch: BatchTokenIDOutSlim | BatchTokenIDOut, connection: int
    ) -> None:
        now = time.monotonic()
        engine = getattr(batch, "engine_index", None)
        if engine not in self.link.registrations:
            engine = min(self.link.registrations, default=None)
        self.referee.batch(index, batch, engine, now)
        try:
            rows = rows_of(batch) if isinstance(batch, BatchTokenIDOut) else batch.rows()
        except DecodeError as error:
            self.halt("ragged-columns", str(error), index)
        for row in rows:
            job = self.jobs.get(row.rid)
            if job is None and row.output_ids and row.rid in self._aborted:
                aborted_at, then = self._aborted[row.rid]
                if aborted_at < self._idle_at and now - then > _LONG_AFTER_SECONDS:
                    text = f"request {quoted(row.rid)}: a token {now - then:.1f} s after its abort"
                    self.blame("output-after-abort", text, index, aborted_at)
            elif job is None or job.ended_at is not None:
                # Nobody else will ever end it, and a pause would wait for it.
                if not row.finished_reason and row.rid not in self._aborted:
                    self.abort(row.rid, job.engine if job else engine)
            else:
                if row.output_ids and not job.is_over:
                    self._last_token_time = now
                job.add(index, row, now)
                if job.engine is not None and job.is_owed:
                    is_shared = self._engine_on.setdefault(connection, job.engine) != job.engine
                    if is_shared:
                        self._engine_on[connection] = None

    def _take_reply(self, index: int, reply: Reply, engine: int | None) -> None:
        key = reply.call_id if isinstance(reply, ControlReplySlim) else type(reply)
        call = self.calls.pair(index, reply, engine)
        if call is not None:
            self.referee.reply(index, call.index, reply)
        elif not self.is_in_doubt:
            what = f"a reply to call {key}" if isinstance(key, int) else f"a {reply.tag()}"
            waiting, earlier = self.calls.waiting(), self.calls.answered.get(key)
            if waiting and earlier is None:
                text = f"{what} came, while {waiting[0].name} waits for its own"
                self.blame("wrong-reply", text, index, waiting[0].index)
            else:
                evidence = [] if earlier is None else [earlier.index, *earlier.replies]
                self.blame("surplus-reply", f"{what} came that nothing waits for", index, *evidence)

    def _died(self, text: str, index: int) -> NoReturn:
        self.is_dead = True
        self.halt("engine-exit", text, index, self._last_sent)
