"""Sends any frames to an engine, reads all that comes back, and tells the observer of both.

Nothing runs in the background: outputs are read only inside `wait`. A wait ends badly after a
stretch of *silence*, not after a fixed time, so that a slow engine is fine as long as it gets on.

What is sent is decoded again to learn what the engine now owes. After a message that engines may
read in different ways, such as a damaged one, the exchange is *in doubt*: it cannot tell which
replies are surplus or what state the engine is in, and claims neither until the doubt is lifted.
"""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from ts_wire.capture import CapturedMessage, Entry
from ts_wire.capture.message import ConnectionChange, Sender, Socket
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import Abort, EngineDead
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.internal import BatchTokenIDOut
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.observer import meanings
from ts_wire.observer.breaches import Breach
from ts_wire.observer.events import Policy
from ts_wire.observer.observer import Observer
from ts_wire.protocol.methods import METHODS
from ts_wire.protocol.rows import rows_of
from ts_wire.rules import states
from ts_wire.testing.check import reading
from ts_wire.testing.check.calls import Call, Reply, named_call
from ts_wire.testing.check.jobs import Job
from ts_wire.testing.check.link import Arrival, RawLink
from ts_wire.text import quoted

_LONG_AFTER_SECONDS = 1.0


class HaltError(Exception):
    """The engine has died, or owes something that does not come. The breach is noted."""


class Exchange:
    """One engine's traffic, from when it connects.

    Attributes:
        ranks: How many answer a call on the internal link, once that is known.
        takes_tagged, takes_calls: Whether it answers tagged calls, and calls by name.
        transcript: The messages, by their numbers.
        breaches: What the engine has broken since they were last taken.
        is_disturbed: The engine may be paused or asleep.
    """

    def __init__(self, link: RawLink) -> None:
        self.link = link
        self.observer = Observer(Policy(take_breach=self._report))
        self.ranks: int | None = None
        self.takes_tagged, self.takes_calls = not link.is_gateway, False
        self.transcript: dict[int, CapturedMessage] = {}
        self.breaches: list[Breach] = []
        self.jobs: dict[str, Job] = {}
        self.count = 0
        self.is_in_doubt = self.is_disturbed = True
        self.is_dead = False
        # The recent calls by the numbers of their messages, and those that are still waited for.
        self._calls: dict[int, Call] = {}
        self._open_calls: list[Call] = []
        self._knows_every_request = False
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
            self._doubt()
            # The engine may take it for an abort.
            for job in self.jobs.values():
                job.is_owed = False
            if isinstance(request, TokenizedGenerateReqInput):
                self._note_job(index, request, engine).is_owed = False
            elif isinstance(request, Abort):
                self._note_abort(index, request, engine)
        elif isinstance(request, TokenizedGenerateReqInput):
            return self._note_job(index, request, engine)
        elif isinstance(request, Abort):
            self._note_abort(index, request, engine)
        elif isinstance(request, ControlCall) and self.takes_calls:
            call = named_call(index, engine, request)
            if call.request is None and request.method in METHODS:
                # The engine may understand a body that we do not.
                self.is_disturbed = True
                self._doubt()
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

    def waiting(self) -> list[Call]:
        self._open_calls = [call for call in self._open_calls if not call.is_answered]
        return list(self._open_calls)

    def give_up_calls(self) -> None:
        """Wait for no call any more. Their replies count as lost, like those in a capture's gap."""
        self._open_calls, self._knows_every_request = [], False
        self.observer.change(ConnectionChange("gap"), self.count + 1, None)

    def is_held(self, job: Job) -> bool:
        request = self.observer.requests.running.get(job.rid)
        return request is not None and request.holder is not None

    def blame(self, rule: str, text: str, index: int, *evidence: int) -> None:
        self._report(Breach(rule, text, index, tuple(sorted({*evidence} - {index}))))

    def halt(self, rule: str, text: str, index: int, *evidence: int) -> NoReturn:
        self.blame(rule, text, index, *evidence)
        raise HaltError

    def lift_doubt(self) -> None:
        """Note that the engine has dealt with all that was sent, and is running."""
        self.is_in_doubt = self.is_disturbed = False
        self._knows_every_request = True
        self._idle_at = self.count
        self.jobs.clear()
        self._calls = {at: call for at, call in self._calls.items() if not call.is_answered}

    def _report(self, breach: Breach) -> None:
        is_unsure = breach.rule == "unknown-request" and not self._knows_every_request
        if not breach.by_frontend and not is_unsure:
            self.breaches.append(breach)

    def _doubt(self) -> None:
        self._knows_every_request = False
        self.observer.doubt()

    def _observe(self, value: object, engine: int | None, meaning: meanings.Meaning) -> Entry:
        """Show the observer the latest message."""
        message, tag = self.transcript[self.count], type(value).__name__
        entry = Entry(self.count, message, tag, value, None, engine, time.monotonic())
        self.observer.take(entry, meaning)
        return entry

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
        self._observe(request, engine, meanings.Jobs([request]))
        return job

    def _note_abort(self, index: int, abort: Abort, engine: int | None) -> None:
        rids = abort.rids
        self._aborted.update(dict.fromkeys(rids, (index, time.monotonic())))
        self._observe(abort, engine, meanings.Cancellation(rids))
        for job in filter(None, map(self.jobs.get, rids)):
            job.is_aborted, job.is_owed = True, False

    def _note(self, call: Call) -> Call:
        self._calls[call.index] = call
        self._open_calls.append(call)
        self.is_disturbed |= isinstance(call.request, states.Stopper)
        has_id, observer = isinstance(call.key, int), self.observer
        is_anonymous = not has_id and None in self._engine_on.values()
        observer.engines.certain = self.ranks or 0
        observer.control.is_in_doubt = self.is_in_doubt or is_anonymous or call.ranks is None
        sent = meanings.CallSent(call.name, call.key, has_id, call.index, call.request)
        self._observe(call.request, call.engine, sent)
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
                self._doubt()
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
        self._observe(batch, engine, meanings.Rows(batch))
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
        key: type | int = reply.call_id if isinstance(reply, ControlReplySlim) else type(reply)
        outcome = reply.outcome()
        state = getattr(reply, "is_paused", getattr(reply, "is_sleeping", None))
        said = meanings.CallAnswered(
            key, isinstance(key, int), outcome.success, outcome.message, state
        )
        call = self._calls.get(self._observe(reply, engine, said).reply_to or 0)
        if call is not None and not call.is_answered:
            call.replies[index] = reply
        elif not self.is_in_doubt:
            what = f"a reply to call {key}" if isinstance(key, int) else f"a {reply.tag()}"
            waiting = self.waiting()
            answered = (each for each in reversed(self._calls.values()) if each.replies)
            earlier = next((e for e in answered if e.key == key), None)
            if waiting and earlier is None:
                text = f"{what} came, while {waiting[0].name} waits for its own"
                self.blame("wrong-reply", text, index, waiting[0].index)
            else:
                evidence = [] if earlier is None else [earlier.index, *earlier.replies]
                self.blame("surplus-reply", f"{what} came that nothing waits for", index, *evidence)

    def _died(self, text: str, index: int) -> NoReturn:
        self.is_dead = True
        self.halt("engine-exit", text, index, self._last_sent)
