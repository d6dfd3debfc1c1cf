"""Keeps an engine connected, and starts it anew where it is told how."""

import contextlib
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from ts_wire.codec.faults import nearest
from ts_wire.protocol.errors import CallTimeoutError, EngineDeadError, MisuseError
from ts_wire.rules.states import REVISIONS
from ts_wire.testing.check import meeting
from ts_wire.testing.check.command import Command
from ts_wire.testing.check.exchange import HaltError
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.link import RawLink
from ts_wire.testing.check.report import Verdict, verdict_of
from ts_wire.text import quoted
from ts_wire.transport import Addresses

Starter: TypeAlias = str | Callable[[Addresses], AbstractContextManager[object]]
_POLL_SECONDS = 0.2
_CONTACT = "It runs a first job, and answers the requests that wake and resume it."


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `EngineCheck`.

    Raises:
        MisuseError: One is out of range.
    """

    start: Starter | None
    bind_after: str | None
    engines: int | None
    revision: str | None
    max_model_len: int | None
    timeout: float
    connect_timeout: float

    def __post_init__(self) -> None:
        if self.revision is not None:
            check_name("revision", self.revision, REVISIONS)
        for name in "engines", "max_model_len", "timeout", "connect_timeout":
            if (size := getattr(self, name)) is not None and not size > 0:
                raise MisuseError(f"{name} must be above 0, not {size}")
        if self.bind_after is not None and not isinstance(self.start, str):
            raise MisuseError("binding after some output needs a command that starts the engine")


def check_name(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise MisuseError(f"unknown {what} {quoted(name)}{nearest(name, known)}")


class Rig:
    """The sockets, and the engine at their other end.

    Attributes:
        frontend: None until an engine has connected.
        is_usable: The engine is idle and working, so that a breach would be a new one.
    """

    def __init__(self, wanted: Addresses, settings: Settings) -> None:
        self.settings = settings
        self.link = RawLink(wanted)
        self.frontend: Frontend | None = None
        self.is_usable = False
        self._engine = contextlib.ExitStack()

    def connect(self) -> Verdict:
        """Wait for the engine, or start it anew, and return how it did at first contact.

        Raises:
            CallError: No engine came.
        """
        settings, earlier = self.settings, self.frontend
        if earlier is not None or settings.bind_after is not None:
            # New sockets hold nothing that was meant for the old engine, or came from it.
            self.close()
        if settings.bind_after is None:
            self._bind()
        command = self._start()
        if command is not None and settings.bind_after is not None:
            lack = f"no line held {quoted(settings.bind_after)}"
            self._await(command.has_said_it.wait, command, lack)
            self._bind()
        self._await(partial(self.link.await_peers, 1), command, "no engine connected")
        meeting.await_engines(self.link, settings.engines, settings.connect_timeout)
        frontend = Frontend(self.link, settings.timeout, settings.max_model_len or 0)
        told = REVISIONS.get(settings.revision or "")
        frontend.observer.reporter.revision = (
            told if earlier is None else earlier.observer.reporter.revision
        )
        self.frontend = frontend
        with contextlib.suppress(HaltError):
            meeting.meet(frontend, settings.engines if earlier is None else earlier.ranks)
            self.is_usable = True
            if frontend.is_disturbed:
                self.restore()
        return self.verdict("contact", _CONTACT)

    def restore(self) -> None:
        assert self.frontend is not None
        # The first try may run into what the engine still owed.
        for _ in range(2):
            with contextlib.suppress(HaltError):
                self.frontend.restore()
                return
        with contextlib.suppress(HaltError):
            self.frontend.abort_all()
            self.frontend.prove_alive()
            return
        self.is_usable = False

    def verdict(self, name: str, text: str) -> Verdict:
        """Take the breaches that have gathered."""
        assert self.frontend is not None
        breaches, self.frontend.breaches = self.frontend.breaches, []
        return verdict_of(name, text, breaches, self.frontend.transcript)

    def close(self) -> None:
        self.is_usable = False
        try:
            self._engine.close()
        finally:
            self.link.close()

    def _bind(self) -> None:
        if self.link.is_closed:
            self.link = RawLink(self.link.addresses)

    def _start(self) -> Command | None:
        start, addresses = self.settings.start, self.link.addresses
        if isinstance(start, str):
            command = Command(start, addresses, self.settings.bind_after)
            self._engine.callback(command.stop)
            return command
        if start is not None:
            self._engine.enter_context(start(addresses))
        return None

    def _await(self, has_come: Callable[[float], bool], command: Command | None, lack: str) -> None:
        seconds = self.settings.connect_timeout
        deadline = time.monotonic() + seconds
        while not has_come(min(_POLL_SECONDS, seconds)):
            # A command that ends well may have left the engine running in the background.
            if command is not None and command.status:
                raise EngineDeadError(f"the command ended with status {command.status}: {lack}")
            if time.monotonic() > deadline:
                raise CallTimeoutError(f"{lack} in {seconds:g} s: {self.link.addresses}")
