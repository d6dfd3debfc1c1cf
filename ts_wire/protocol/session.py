"""The frontend's state on either link: what is pending, and when it is sent, ends or fails."""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from ts_wire.errors import WireError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.protocol.errors import (
    CallCancelledError,
    CallError,
    CallTimeoutError,
    EngineDeadError,
    InvalidJobError,
    QueueFullError,
)
from ts_wire.protocol.lanes import Lane
from ts_wire.protocol.pending import Frames, Pending, Readiness, Stream, TaggedCall
from ts_wire.text import counted, quoted

# An engine's last outputs travel on another connection than the news of its end.
SETTLING_SECONDS = 0.1
# How long a new call waits for a dead engine's replacement, which may be connecting just now.
RETURN_SECONDS = 1.0


class Port(Protocol):
    """A session's way out."""

    @property
    def where(self) -> str:
        """The addresses, for error messages."""

    def send(self, engine: int, frames: Frames) -> bool:
        """Queue a message without blocking. False means that the queue is full."""

    def report(self, problem: WireError) -> None:
        """Note something that concerns no caller."""


class Session(ABC):
    """Takes events and the time, and ends what is pending. Call `advance` after any events.

    Attributes:
        wake_at: When to call `advance` at the latest.
        settle_at: When the engines that are leaving count as dead; infinite if none is.
    """

    def __init__(self, port: Port, engines: int, max_pending: int) -> None:
        self.port = port
        self.engines = engines
        self.wake_at = self.settle_at = math.inf
        self.lanes: dict[str, Lane] = {}
        self.streams: dict[str, Stream] = {}
        self.aborted: OrderedDict[str, None] = OrderedDict()
        self._max_pending = max_pending
        self._pending: dict[Pending, None] = {}
        self._unrouted: dict[Pending, None] = {}
        self._load: Counter[int] = Counter()
        self._has_news = False

    @abstractmethod
    def _route(self, item: Pending) -> Sequence[int] | None:
        """Return the engines to send to, or None to wait. Raise a `CallError` to refuse."""

    @abstractmethod
    def _transmit(self, item: Pending, engines: Sequence[int]) -> Sequence[int]:
        """Send the request, and return the engines that it was queued for."""

    @abstractmethod
    def _everyone(self) -> Sequence[int]: ...

    @abstractmethod
    def _send_abort(self, stream: Stream) -> bool: ...

    @abstractmethod
    def _settle(self) -> None:
        """Fail what the engines that left will not finish."""

    @abstractmethod
    def _dead_needed_by(self, item: Pending) -> str | None:
        """Name the dead engines that the item waits for, if it does."""

    @abstractmethod
    def _attendance(self) -> str:
        """Say who is connected."""

    def submit(self, item: Pending, now: float) -> None:
        """Send the item as soon as that is safe. A refusal that is certain now is raised."""
        self.advance(now)
        self._check_room(item)
        engines = self._route(item)
        item.deadline = now + item.timeout
        self.wake_at = min(self.wake_at, item.deadline)
        self._pending[item] = None
        if isinstance(item, Stream):
            self.streams[item.rid] = item
        if engines is None or self.settle_at < math.inf:
            self._unrouted[item] = None
            self._expect_return(item, now)
        else:
            self._start(item, engines)

    def cancel(self, item: Pending) -> bool:
        if item.is_done:
            return False
        self.fail(item, CallCancelledError(f"{item.name} was cancelled"))
        return True

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        """Stop waiting for the replies to calls that have ended, and return their number."""
        forgotten = 0
        for tag, lane in self.lanes.items():
            if lane.call is None and (reply_type is None or reply_type.tag() == tag):
                forgotten += lane.owed
                lane.owed = 0
        self._has_news = True
        return forgotten

    def close(self, error_type: type[CallError], reason: str) -> None:
        for item in list(self._pending):
            self.fail(item, error_type(f"{item.name}: {reason}"))

    def advance(self, now: float) -> None:
        """Apply timeouts and deaths, then send what has become sendable."""
        if now >= self.wake_at:
            self._expire(now)
        if self._has_news and self.settle_at == math.inf:
            self._has_news = False
            for lane in self.lanes.values():
                while lane.queue and not lane.owed:
                    self._send(lane.queue.popitem(last=False)[0], self._everyone())
            for item in list(self._unrouted):
                self._retry(item, now)

    def lane_changed(self, lane: Lane) -> None:
        if lane.queue and not lane.owed:
            self._has_news = True

    def finish(self, item: Pending) -> None:
        item.is_done, item.frames = True, []
        del self._pending[item]
        self._unrouted.pop(item, None)
        if isinstance(item, TaggedCall):
            lane = self.lanes.get(item.reply_type.tag())
            if lane is not None:
                lane.leave(item)
        elif isinstance(item, Stream):
            del self.streams[item.rid]
            self._load.subtract(item.sent_to)
        item.notify()

    def fail(self, item: Pending, error: CallError) -> None:
        error.replies, error.was_sent = item.replies, bool(item.sent_to)
        item.error = error
        if isinstance(item, Stream) and item.sent_to:
            self._abort(item)
        self.finish(item)

    def _check_room(self, item: Pending) -> None:
        is_stream = isinstance(item, Stream)
        # Counted apart, so that streams can never crowd a control call out.
        count = len(self.streams) if is_stream else len(self._pending) - len(self.streams)
        if count >= self._max_pending:
            others = counted(count, "stream" if is_stream else "call")
            raise QueueFullError(f"{item.name}: {others} pending already (max_pending)")
        if isinstance(item, Stream) and (item.rid in self.streams or item.rid in self.aborted):
            raise InvalidJobError(
                f"rid {quoted(item.rid)} is running, or was aborted and may still have outputs "
                "on the way: build the job again with a new one"
            )

    def _retry(self, item: Pending, now: float) -> None:
        try:
            engines = self._route(item)
        except CallError as error:
            self.fail(item, error)
            return
        if engines is None:
            self._expect_return(item, now)
        else:
            del self._unrouted[item]
            self._start(item, engines)

    def _start(self, item: Pending, engines: Sequence[int]) -> None:
        if isinstance(item, Readiness):
            self.finish(item)
            return
        if isinstance(item, TaggedCall):
            tag = item.reply_type.tag()
            lane = self.lanes.get(tag) or self.lanes.setdefault(tag, Lane(item.reply_type))
            if lane.owed or lane.queue:
                lane.queue[item] = None
                return
        self._send(item, engines)

    def _send(self, item: Pending, engines: Sequence[int]) -> None:
        item.sent_to = self._transmit(item, engines)
        item.frames = []
        if isinstance(item, TaggedCall):
            lane = self.lanes[item.reply_type.tag()]
            lane.call, lane.reply_type = item, item.reply_type
            lane.owed, lane.debtors = len(item.sent_to), item.sent_to
        elif isinstance(item, Stream):
            self._load.update(item.sent_to)
        if len(item.sent_to) < len(engines):
            reason = f"an engine has stopped reading its input ({self.port.where})"
            self.fail(item, QueueFullError(f"{item.name}: {reason}"))

    def _abort(self, stream: Stream) -> None:
        self.aborted[stream.rid] = None
        if len(self.aborted) > 2 * self._max_pending:
            self.aborted.popitem(last=False)
        if not self._send_abort(stream):
            reason = "could not be aborted: its engine has stopped reading its input"
            self.port.report(QueueFullError(f"{stream.name} {reason}"))

    def _least_busy(self, engines: Iterable[int]) -> int:
        return min(engines, key=self._load.__getitem__)

    def _start_settling(self, now: float) -> None:
        self.settle_at = now + SETTLING_SECONDS
        self.wake_at = min(self.wake_at, self.settle_at)

    def _routed(self) -> list[Pending]:
        return [item for item in self._pending if item not in self._unrouted]

    def _fail_dead(self, item: Pending, who: str) -> None:
        progress = f"; {self._progress(item)}" if item.sent_to else ""
        reason = f"{who} exited or lost its connection{progress} ({self.port.where})"
        self.fail(item, EngineDeadError(f"{item.name}: {reason}"))

    def _write_off(self, dead: Collection[int]) -> None:
        for lane in self.lanes.values():
            lane.write_off(dead)

    def _expect_return(self, item: Pending, now: float) -> None:
        if not isinstance(item, Readiness) and self._dead_needed_by(item):
            item.give_up_at = min(item.give_up_at, now + RETURN_SECONDS)
            self.wake_at = min(self.wake_at, item.give_up_at)

    def _expire(self, now: float) -> None:
        if now >= self.settle_at:
            self._settle()
            self.settle_at, self._has_news = math.inf, True
        for item in [item for item in self._unrouted if now >= item.give_up_at]:
            item.give_up_at = math.inf
            who = self._dead_needed_by(item)
            if who:
                self._fail_dead(item, who)
        for item in [item for item in self._pending if now >= item.deadline]:
            reason = f"timed out after {item.timeout:g} s: {self._progress(item)}"
            self.fail(item, CallTimeoutError(f"{item.name} {reason} ({self.port.where})"))
        self.wake_at = min(
            self.settle_at,
            min((item.deadline for item in self._pending), default=math.inf),
            min((item.give_up_at for item in self._unrouted), default=math.inf),
        )

    def _progress(self, item: Pending) -> str:
        if isinstance(item, Readiness):
            return self._attendance()
        if isinstance(item, Stream):
            return "no further output" if item.sent_to else f"not sent: {self._attendance()}"
        expected = len(item.sent_to or item.wanted or ()) or self.engines
        count = f"{len(item.replies)} of {expected} replies"
        if item.sent_to:
            return count + self._silent_engines(item)
        if not isinstance(item, TaggedCall) or item in self._unrouted:
            return f"{count}; not sent: {self._attendance()}"
        lane = self.lanes[item.reply_type.tag()]
        if lane.call is not None or not lane.owed:
            return f"{count}; not sent: it was queued behind another call of its type"
        return (
            f"{count}; not sent: an earlier call is still owed "
            f"{counted(lane.owed, 'reply', 'replies')}; if none will come, call reset()"
        )

    def _silent_engines(self, item: Pending) -> str:
        return ""
