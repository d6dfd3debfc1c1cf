"""The frontend's state on either link: what is pending, and when it is sent, ends or fails.

A session has no sockets and no clock. One thread tells it what has happened, and the time, and
then calls `advance`. It sends through its `Port`, and lists what has news in `changed`.

An item is a call, a stream or a wait for the engines. It goes through up to three stages.

1. It is *held* while the engines that it needs are missing, or are too many.
2. A tagged call is *queued* while its type is owed replies. `lanes` explains why.
3. It is *sent*. `outputs` then gives it its replies or rows.

It ends in `finish`, with a result, or in `fail`. Each item has a deadline, so each ends.

News of a closed connection can overtake the engine's last outputs, which travel on another one. So
the session first *settles*: for a moment it reads and sends nothing new. Then it fails what
depended on that engine. If only the outputs' connection broke, the engine lives but something may
be lost. The items in flight are *suspects* then, and fail unless more is heard of them soon.

`internal` and `gateway` say who is present and how a message reaches them.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, get_args

from ts_wire.client.session import versions
from ts_wire.client.session.agenda import Agenda, fits
from ts_wire.client.session.fence import Fence
from ts_wire.client.session.groups import StreamGroup
from ts_wire.client.session.lanes import Lane
from ts_wire.client.session.pending import Awaited, Pending, Readiness, Stream, TaggedCall
from ts_wire.client.session.port import Port
from ts_wire.client.session.request_ids import RequestIds
from ts_wire.client.session.results import note_versions, result_of, version_reply
from ts_wire.client.session.roster import Roster
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.protocol.errors import (
    CallCancelledError,
    CallError,
    CallTimeoutError,
    EngineDeadError,
    InvalidJobError,
    QueueFullError,
)
from ts_wire.protocol.multipart import Frames, size_of
from ts_wire.rules.states import WeightLoad
from ts_wire.text import counted, quoted

SETTLING_SECONDS = 0.1
# How long a new call waits for a dead engine's replacement, which may be connecting just now.
RETURN_SECONDS = 1.0
_LOAD_REPLIES = tuple(load.reply_type() for load in get_args(WeightLoad))
_doubt_of = attrgetter("doubt")
_MAY_STILL_DRAIN = (
    "a connection was lost during an earlier one, and the engine is paused, so it cannot be known "
    "whether that reply is still to come. Resume the engine, or call reset() if it has drained"
)


class Session(ABC):
    """Takes events and the time, and ends what is pending.

    Attributes:
        settle_at: When the engines that are leaving count as dead; infinite if none is.
        changed: The items whose waiters are to be woken. Whoever does that empties the list.
        groups: The groups of streams to which steps may still come.
    """

    def __init__(
        self, port: Port, engines: int, max_pending: int, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self.port, self.engines, self.max_pending, self.limits = port, engines, max_pending, limits
        self.settle_at = math.inf
        self.changed: list[Awaited] = []
        self.groups: dict[StreamGroup, None] = {}
        self.lanes: dict[str, Lane] = {}
        self.ids = RequestIds()
        self.roster = Roster(port.report)
        self._now = 0.0
        self._agenda = Agenda()
        self._fence = Fence(self.lanes, self._ask)
        self._streams_on: defaultdict[int, int] = defaultdict(int)
        self._has_news = False

    @property
    def wake_at(self) -> float:
        """When to call `advance` at the latest."""
        return min(self.settle_at, self._agenda.due_at)

    @abstractmethod
    def frames_of(self, request: Any) -> Frames: ...

    @abstractmethod
    def check(self, stream: Stream) -> None:
        """Raise if no engine would take the job. Any thread may call this."""

    @abstractmethod
    def _route(self, item: Pending) -> Sequence[int] | None:
        """Return the engines to send to, or None to wait. Raise a `CallError` to refuse."""

    @abstractmethod
    def _transmit(self, item: Pending, engines: Sequence[int]) -> bool:
        """Send the request to all of the engines, or to none if one has no room."""

    @abstractmethod
    def _everyone(self) -> Sequence[int]: ...

    @abstractmethod
    def _renamed(self, frames: Frames, rid: str) -> Frames:
        """Return a job's frames with another id."""

    @abstractmethod
    def _send_abort(self, wire_id: str, engines: Sequence[int]) -> bool: ...

    @abstractmethod
    def _settle(self) -> None:
        """Fail what the engines that left will not finish."""

    @abstractmethod
    def _has_surplus_output(self) -> bool:
        """Return whether an output connection is open that may be a former engine's."""

    @abstractmethod
    def _hindrance(self, item: Pending) -> CallError | None:
        """Return the error for a held item that waits on a fault, such as a dead engine."""

    @abstractmethod
    def _attendance(self) -> str:
        """Say who is connected."""

    def on_rows_of_aborted(self, wire_ids: list[str]) -> None:  # noqa: B027
        """Rows have come for aborted requests. Usually they were sent before the abort arrived."""

    def submit(self, item: Pending, now: float) -> None:
        """Send the item as soon as that is safe. A refusal that is certain now is raised."""
        self.advance(now)
        self._check_room(item)
        engines = self._route(item)
        self._agenda.add(item, now)
        if type(item) is Stream:
            self.ids.by_rid[item.rid] = item
        if engines is None or self.settle_at < math.inf:
            self._agenda.held[item] = None
            self._expect_relief(item)
        else:
            self._start(item, engines)
        if item.frames:
            self._agenda.keep_frames(item)

    def cancel(self, item: Pending) -> bool:
        if item not in self._agenda.items:
            return False
        self.fail(item, CallCancelledError(f"{item.name} was cancelled"))
        return True

    def abort(self, rids: Iterable[str] | None) -> None:
        """Cancel these streams, or all. Other ids are aborted too: an earlier client's, say."""
        for rid in list(self.ids.by_rid) if rids is None else rids:
            if rid in self.ids.by_rid:
                self.cancel(self.ids.by_rid[rid])
            elif (renamed := self.ids.renamed.get(rid)) is not None:
                self.cancel(renamed)
            else:
                self._abort(rid, self._everyone())

    def admit(self, engine: int) -> None:
        self.roster.admit(engine)
        self._has_news = True

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        """Stop waiting for the replies to calls that have ended, and return their number."""
        query = self._fence.query
        if query is not None and reply_type in (None, query.reply_type) and self.cancel(query):
            self._fence.take_answers()
            self._lane_of(query).owed = 0
        forgotten = 0
        for tag, lane in self.lanes.items():
            if lane.call is None and (reply_type is None or reply_type.tag() == tag):
                forgotten += lane.owed
                lane.owed = 0
        self._has_news = True
        return forgotten

    def close(self, error_type: type[CallError], reason: str) -> None:
        items = list(self._agenda.items)
        try:
            for item in items:
                self.fail(item, error_type(f"{item.name}: {reason}"))
        finally:
            # What has ended the I/O thread may recur above. No caller may be left waiting.
            for item in [item for item in items if not item.is_done]:
                item.error, item.is_done = error_type(f"{item.name}: {reason}"), True
                self.changed.append(item)

    def advance(self, now: float) -> None:
        """Apply timeouts and deaths, then send what has become sendable."""
        self._now = now
        if now >= self.settle_at:
            self._settle()
            self.settle_at, self._has_news = math.inf, True
        if now >= self._agenda.due_at:
            self._expire()
        while self._has_news and self.settle_at == math.inf:
            self._has_news = False
            for call in self._fence.take_answers():
                reason = f"{_MAY_STILL_DRAIN} ({self.port.where})"
                self.fail(call, EngineDeadError(f"{call.name} was not sent: {reason}"))
            for lane in self.lanes.values():
                while lane.queue and not lane.owed:
                    call = lane.queue.popitem(last=False)[0]
                    self._send_call(call, call.wanted or self._everyone())
            for item in list(self._agenda.held):
                self._retry(item)
            self._fence.ask_if_needed(self._has_surplus_output)

    def lane_changed(self, lane: Lane) -> None:
        if not lane.owed and (lane.queue or any(map(_doubt_of, self.lanes.values()))):
            self._has_news = True

    def on_surplus_reply(self, reply: ControlOutput) -> None:
        """If a load is answered once too often, an earlier reply was a former frontend's."""
        if reply.tag() in self.lanes and isinstance(reply, _LOAD_REPLIES):
            self.roster.distrust()
            self.relabel()

    def on_answered(self, call: TaggedCall) -> None:
        if call.unasked:
            self._send_call(call, call.unasked)
        else:
            self.finish(call)

    def finish(self, item: Pending) -> None:
        self._agenda.remove(item)
        if type(item) is Stream:
            self.ids.remove(item)
            for engine in item.sent_to:
                self._streams_on[engine] -= 1
        else:
            self._finish_call(item)
        item.is_done = True
        self.changed.append(item)

    def fail(self, item: Pending, error: CallError, *, is_running: bool = True) -> None:
        error.replies, error.was_sent = item.replies, bool(item.sent_to)
        item.error = error
        if type(item) is Stream and item.sent_to and is_running:
            self._abort(item.wire_id, item.sent_to)
        self.finish(item)

    def relabel(self) -> None:
        """Have the streams follow what the roster says of their engines' weights."""
        versions.relabel(self.roster, self.ids.by_rid.values())

    def _check_room(self, item: Pending) -> None:
        streams = self.ids.by_rid
        # Counted apart, so that streams can never crowd a control call out.
        count = len(streams) if type(item) is Stream else len(self._agenda.items) - len(streams)
        if count >= self.max_pending:
            others = counted(count, "stream" if type(item) is Stream else "call")
            raise QueueFullError(f"{item.name}: {others} pending already (max_pending)")
        if (unsent := self._agenda.unsent_bytes) and not fits(unsent, size_of(item.frames)):
            waiting = f"{unsent >> 20:,} MiB of requests wait to be sent already"
            raise QueueFullError(f"{item.name}: {waiting} ({self._attendance()})")
        if type(item) is Stream and item.rid in streams:
            raise InvalidJobError(f"rid {quoted(item.rid)} is running: give the job a new one")

    def _retry(self, item: Pending) -> None:
        try:
            engines = self._route(item)
        except CallError as error:
            self.fail(item, error)
            return
        if engines is None:
            self._expect_relief(item)
        else:
            del self._agenda.held[item]
            item.give_up_at = math.inf
            self._start(item, engines)

    def _start(self, item: Pending, engines: Sequence[int]) -> None:
        if type(item) is Stream:
            self._send_job(item, engines)
        elif type(item) is Readiness:
            self.finish(item)
        elif type(item) is TaggedCall and ((lane := self._lane_of(item)).owed or lane.queue):
            lane.queue[item] = None
            self._has_news |= lane.needs_fence
        else:
            self._send_call(item, engines)

    def _lane_of(self, call: TaggedCall) -> Lane:
        if call.lane is None:
            tag = call.reply_type.tag()
            call.lane = self.lanes.get(tag) or self.lanes.setdefault(tag, Lane(call.reply_type))
        return call.lane

    def _send_job(self, stream: Stream, engines: Sequence[int]) -> None:
        self.ids.name(stream)
        if stream.wire_id != stream.rid:
            stream.frames = self._renamed(stream.frames, stream.wire_id)
        if not self._transmit(stream, engines):
            self._fail_for_lack_of_room(stream)
            return
        stream.sent_to, stream.weight_version = engines, self.roster.version_on(engines[0])
        self._streams_on[engines[0]] += 1
        self._agenda.drop_frames(stream)

    def _send_call(self, call: Pending, engines: Sequence[int]) -> None:
        if type(call) is TaggedCall and call.says_who:
            engines, call.unasked = engines[:1], engines[1:]
        if not self._transmit(call, engines):
            self._fail_for_lack_of_room(call)
            return
        call.sent_to = (*call.sent_to, *engines)
        if call.lasting is not None:
            call.incarnations = call.incarnations or self.roster.incarnations
            self.roster.call_sent(call, engines)
            self.relabel()
        if type(call) is TaggedCall:
            self._lane_of(call).enter(call, engines)
            if call.unasked:
                return
        self._agenda.drop_frames(call)

    def _fail_for_lack_of_room(self, item: Pending) -> None:
        reason = f"an engine has stopped reading its input ({self.port.where})"
        self.fail(item, QueueFullError(f"{item.name}: {reason}"))

    def _finish_call(self, call: Pending) -> None:
        wants_version = False
        if type(call) is TaggedCall:
            lane, wants_version = self._lane_of(call), call.wants_version
            lane.leave(call)
            self._has_news |= lane.needs_fence or call is self._fence.query
        as_received = call.replies.copy()
        senders = self._gather_replies(call)
        if wants_version:
            call.replies[:] = self._version_replies(as_received, senders)
        if call.lasting is not None and call.sent_to:
            self.roster.call_ended(call, senders)
            self.relabel()
            self._has_news |= bool(self._agenda.held)
        if isinstance(call.error, CallError):
            call.error.engines = senders
        elif wants_version:
            call.result = result_of(call.replies, senders)
            note_versions(call.result)
        else:
            call.result = result_of(call.replies, senders, as_received)

    def _version_replies(self, states: list[Any], senders: Sequence[int | None]) -> list[Any]:
        return [
            version_reply(reply.internal_state, self.roster.version_on(who), who or 0)
            for reply, who in zip(states, senders, strict=True)
        ]

    def _gather_replies(self, call: Pending) -> Sequence[int | None]:
        """Give an ended call's replies their final form, and return who sent each."""
        # A tagged reply does not say whose it is, but there may be only one engine to choose.
        return [call.sent_to[0] if len(call.sent_to) == 1 else None] * len(call.replies)

    def _ask(self, query: ControlRequest[Any], engines: list[int]) -> TaggedCall | None:
        """Send one of the fence's queries now, or return None."""
        frames = self.frames_of(query)
        call = TaggedCall(query.tag(), math.inf, frames, engines, reply_type=query.reply_type())
        try:
            reachable = self._route(call)
        except CallError:
            return None
        if reachable is None:
            return None
        self._agenda.add(call, self._now)
        self._send_call(call, reachable)
        return None if call.is_done else call

    def _abort(self, wire_id: str, engines: Sequence[int]) -> None:
        self.ids.note_abort(wire_id, self._now)
        if not self._send_abort(wire_id, engines):
            reason = "could not be aborted: its engine has stopped reading its input"
            self.port.report(QueueFullError(f"request {quoted(wire_id)} {reason}"))

    def _least_busy(self, engines: Iterable[int]) -> int:
        return min(engines, key=self._streams_on.__getitem__)

    def _start_settling(self, now: float) -> None:
        self.settle_at = now + SETTLING_SECONDS

    def _doubt_lanes(self) -> None:
        for lane in self.lanes.values():
            lane.cast_doubt()
        self._has_news = True

    def _suspect(self, items: Iterable[Pending], now: float) -> None:
        """Outputs of these items may be lost. They fail unless more is heard of them soon."""
        self._doubt_lanes()
        for item in items:
            if type(item) is Stream and not item.is_counted:
                # A gap in its tokens would go unnoticed.
                self.fail(item, self._death(item, "its engine"))
            elif item.sent_to:
                self._agenda.suspect(item, now)

    def _death(self, item: Pending, who: str) -> EngineDeadError:
        progress = f"; {self._progress(item)}" if item.sent_to else ""
        reason = f"{who} exited or lost its connection{progress} ({self.port.where})"
        return EngineDeadError(f"{item.name}: {reason}")

    def _expect_relief(self, item: Pending) -> None:
        """An item that is held by a fault, such as a dead engine, waits only a moment."""
        if self._hindrance(item) is not None:
            self._agenda.give_up_by(item, self._now + RETURN_SECONDS)

    def _expire(self) -> None:
        agenda = self._agenda
        for item in agenda.given_up(self._now):
            error = self._hindrance(item) if item in agenda.held else self._death(item, "an engine")
            if error is not None:
                self.fail(item, error)
        for item in agenda.timed_out(self._now):
            reason = f"timed out after {item.timeout:g} s: {self._progress(item)}"
            self.fail(item, CallTimeoutError(f"{item.name} {reason} ({self.port.where})"))
        agenda.find_next_due()

    def _progress(self, item: Pending) -> str:
        if type(item) is Readiness:
            return self._attendance()
        if type(item) is Stream:
            return "no further output" if item.sent_to else f"not sent: {self._attendance()}"
        expected = len(item.wanted or ()) or self.engines
        count = f"{len(item.replies)} of {expected} replies"
        if item.sent_to:
            return count + self._silent_engines(item)
        if type(item) is not TaggedCall or item in self._agenda.held:
            return f"{count}; not sent: {self._attendance()}"
        return f"{count}; not sent: {self._lane_of(item).why_shut()}"

    def _silent_engines(self, item: Pending) -> str:
        return ""
