"""What a client asks of its link, and how the two ZMQ links do it from a caller's thread."""

import asyncio
import contextlib
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from ts_wire.client.readers import Feed
from ts_wire.client.session import backlog, submissions
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.groups import StreamGroup
from ts_wire.client.session.internal import InternalSession
from ts_wire.client.session.jobs import InferenceJob
from ts_wire.client.session.pending import Pending, Readiness, Stream
from ts_wire.client.session.results import result_of
from ts_wire.client.session.roster import EngineChange
from ts_wire.client.streams import StepStream, TokenStream
from ts_wire.client.waiting import Owner
from ts_wire.client.zmq.driver import Driver
from ts_wire.client.zmq.links import Link
from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.errors import ClosedError, LayoutWarning, MisuseError
from ts_wire.protocol.multipart import size_of
from ts_wire.sockets.addresses import Addresses

# A caller waits for the I/O thread to take anything larger, which bounds the inbox's bytes.
_POSTED_BYTES, _POSTED_JOBS = 1 << 16, 1024


class Carrier(Owner, Protocol):
    """Any thread may call these. None waits for an engine, and a certain failure is raised."""

    @property
    def addresses(self) -> Addresses: ...

    @property
    def problems(self) -> list[WireError]: ...

    @property
    def registrations(self) -> dict[int, EngineCoreReadyResponse]: ...

    @property
    def changes(self) -> list[EngineChange]: ...

    @property
    def newcomers(self) -> dict[int, str]: ...

    @property
    def incarnations(self) -> Mapping[Any, object]:
        """For each engine, a value that changes when another process may have taken its place."""

    def start_request(
        self,
        request: ControlRequest[Any] | ControlCall,
        timeout: float | None,
        engines: Iterable[Any] | None,
    ) -> Pending: ...

    def start_call(
        self, method: str, args: list[Any], timeout: float | None, engines: Iterable[Any] | None
    ) -> Pending: ...

    def start_job(
        self, job: InferenceJob, timeout: float | None, engines: Iterable[Any] | None
    ) -> TokenStream: ...

    def start_steps(self, keeps_open: bool) -> StepStream: ...

    def start_abort(self, rids: Sequence[str] | None) -> Pending: ...

    def start_waiting(self, timeout: float) -> Pending: ...

    def reset(self, reply_type: type[ControlOutput] | None) -> int: ...

    def admit(self, engine: int) -> None: ...

    def close(self, reason: str = ...) -> None: ...


class ZmqCarrier:
    """Encodes in the caller's thread, and hands the rest to the driver.

    `loop` is that of an `AsyncClient`, which must not be blocked, and with which the client ends.
    """

    def __init__(
        self, link: Link, wanted: Addresses, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        try:
            link.bind(wanted)
            self._driver = Driver(link)
        except BaseException:
            link.sockets.close()
            raise
        self._link, self._session = link, link.session
        self._loop, self._loop_thread = loop, None if loop is None else threading.get_ident()

    @property
    def addresses(self) -> Addresses:
        return self._link.addresses

    @property
    def problems(self) -> list[WireError]:
        return list(self._link.latest)

    @property
    def registrations(self) -> dict[int, EngineCoreReadyResponse]:
        session = self._session
        return dict(session.fleet.present) if isinstance(session, GatewaySession) else {}

    @property
    def changes(self) -> list[EngineChange]:
        return list(self._session.roster.changes)

    @property
    def newcomers(self) -> dict[int, str]:
        return dict(self._session.roster.newcomers)

    @property
    def incarnations(self) -> Mapping[Any, object]:
        return self._session.roster.incarnations

    def start_request(
        self,
        request: ControlRequest[Any] | ControlCall,
        timeout: float | None,
        engines: Iterable[Any] | None,
    ) -> Pending:
        session = self._session
        if isinstance(request, ControlCall):
            method, args = request.method, request.args
            return self._start(submissions.raw_call(session, method, args, timeout, engines))
        return self._start(submissions.typed_call(session, request, timeout, engines))

    def start_call(
        self, method: str, args: list[Any], timeout: float | None, engines: Iterable[Any] | None
    ) -> Pending:
        return self._start(submissions.named_call(self._session, method, args, timeout, engines))

    def start_job(
        self, job: InferenceJob, timeout: float | None, engines: Iterable[Any] | None
    ) -> TokenStream:
        """Post a job that the session is all but sure to take. For any other, wait for its word."""
        session, driver = self._session, self._driver
        stream = submissions.stream(session, job, timeout, engines, self._place)
        # It comes first: if an interrupt drops it, that aborts the job.
        handle = TokenStream(self, stream)
        posted, running = len(driver.inbox), session.ids.by_rid
        if (
            stream.rid in driver.posted
            or stream.rid in running
            or posted >= _POSTED_JOBS
            or posted + len(running) >= session.max_pending
            or size_of(stream.frames) > _POSTED_BYTES
        ):
            self._start(stream)
            return handle
        self._check_usable()
        session.check(stream)
        driver.posted.add(stream.rid)
        driver.post(stream)
        # If the driver ended just now, it may have emptied its inbox for the last time.
        driver.check_open()
        return handle

    def start_steps(self, keeps_open: bool) -> StepStream:
        self._check_usable()
        steps = StepStream(self, group := StreamGroup(keeps_open))
        self.fetch(group)
        return steps

    def start_abort(self, rids: Sequence[str] | None) -> Pending:
        self._check_usable()
        self._driver.ask(lambda now: self._session.abort(rids))
        return Pending("abort", 0.0, [], result=result_of([]), is_done=True)

    def start_waiting(self, timeout: float) -> Pending:
        return self._start(Readiness("waiting for engines", timeout, []))

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        self._check_usable()
        return self._driver.ask(lambda now: self._session.reset(reply_type))

    def admit(self, engine: int) -> None:
        self._check_usable()
        if engine not in self.registrations:
            raise MisuseError(f"engine {engine} is not among the registrations")
        self._driver.ask(lambda now: self._session.admit(engine))

    def cancel(self, item: Pending | StreamGroup) -> bool:
        try:
            return not item.is_done and self._driver.ask(partial(self._cancel, item))
        except ClosedError:
            return False

    def abandon(self, feed: Feed) -> None:
        def cancel(now: float) -> None:
            self._cancel(feed, now)
            if isinstance(feed, Stream):
                # An interrupt may have come between noting the id and posting the job.
                self._driver.posted.discard(feed.rid)

        self._driver.post(cancel)

    def fetch(self, feed: Feed) -> None:
        driver = self._driver
        driver.post(partial(self._fetch, feed))
        if driver.end is not None and isinstance(feed, StreamGroup) and not driver.is_forked:
            # The I/O thread may not run that any more. Once it is gone, this thread can.
            driver.close()
            self._fetch(feed, 0.0)
            driver.wake_readers()

    def catch_up(self, stream: Stream) -> None:
        if stream.rid in self._driver.posted:
            with contextlib.suppress(ClosedError):
                self._driver.ask(lambda now: None)

    def check_alive(self) -> None:
        if self._driver.is_forked:
            self._driver.check_open()
        if self._loop is not None and self._loop.is_closed() and self._driver.end is None:
            self._driver.close("the client's I/O worker is gone: its event loop has ended")

    def check_may_block(self) -> None:
        self.check_alive()
        if threading.get_ident() == self._loop_thread and self._driver.end is None:
            raise MisuseError("blocking here would stop the client's own event loop: use await")

    def warn(self) -> None:
        """Issue warnings in a caller's thread, where a filter may turn them into exceptions."""
        while self._link.warnings:
            with contextlib.suppress(IndexError):
                warnings.warn(self._link.warnings.pop(0), LayoutWarning, stacklevel=5)

    def close(self, reason: str = "the client is closed") -> None:
        self._driver.close(reason)

    def _check_usable(self) -> None:
        if self._driver.end is not None or (self._loop is not None and self._loop.is_closed()):
            self.check_alive()
            self._driver.check_open()
        if self._link.warnings:
            self.warn()

    def _start(self, item: Pending) -> Pending:
        self._check_usable()
        self._driver.ask(partial(self._session.submit, item))
        return item

    def _place(self, session: InternalSession, devices: Sequence[int]) -> int:
        if len(devices) == 1:
            return session.place(devices)
        return self._driver.ask(lambda now: session.place(devices))

    def _cancel(self, item: Pending | StreamGroup, now: float) -> bool:
        if not isinstance(item, StreamGroup):
            return self._session.cancel(item)
        was_running, item.is_cancelled = not item.is_done, True
        self._fetch(item, now)
        return was_running

    def _fetch(self, feed: Feed, now: float) -> None:
        session = self._session
        session.changed.append(feed)
        if isinstance(feed, StreamGroup):
            session.groups[feed] = None
            feed.take_in()
            if feed.is_cancelled:
                feed.keeps_open = False
                for stream in feed.members:
                    session.cancel(stream)
        elif feed.wants_rows and not feed.is_done:
            backlog.release(feed)
