"""Keeps an engine connected, and starts it anew where it is told how."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from ts_wire.protocol.errors import CallTimeoutError, EngineDeadError
from ts_wire.rules.states import Revision
from ts_wire.testing.conformance import meeting
from ts_wire.testing.conformance.exchange import HaltError
from ts_wire.testing.conformance.frontend import Frontend
from ts_wire.testing.conformance.link import RawLink
from ts_wire.testing.conformance.report import Verdict, verdict_of
from ts_wire.transport import Addresses

Starter: TypeAlias = str | Callable[[Addresses], AbstractContextManager[object]]
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 3.0
_STANDARD_ERROR = 2
_CONTACT = "It runs a first job, and answers the requests that wake and resume it."


@dataclass(frozen=True, slots=True)
class Settings:
    start: Starter | None
    engines: int | None
    revision: Revision | None
    max_model_len: int
    timeout: float
    connect_timeout: float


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
        if earlier is not None:
            # New sockets hold nothing that was meant for the old engine, or came from it.
            self.close()
            self.link = RawLink(self.link.addresses)
        self._await_engine(self._start())
        meeting.await_engines(self.link, settings.engines, settings.connect_timeout)
        self.frontend = frontend = Frontend(self.link, settings.timeout, settings.max_model_len)
        frontend.referee.revision = (
            settings.revision if earlier is None else earlier.referee.revision
        )
        with contextlib.suppress(HaltError):
            meeting.meet(frontend, settings.engines if earlier is None else earlier.ranks)
            self.is_usable = True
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

    def _start(self) -> "subprocess.Popen[bytes] | None":
        start, addresses = self.settings.start, self.link.addresses
        if isinstance(start, str):
            return self._engine.enter_context(_running(start, addresses))
        if start is not None:
            self._engine.enter_context(start(addresses))
        return None

    def _await_engine(self, process: "subprocess.Popen[bytes] | None") -> None:
        seconds = self.settings.connect_timeout
        deadline = time.monotonic() + seconds
        while not self.link.await_peers(1, min(_POLL_SECONDS, seconds)):
            # A command that ends well may have left the engine running in the background.
            if process is not None and process.poll():
                status = process.returncode
                raise EngineDeadError(
                    f"the command ended with status {status}; no engine connected"
                )
            if time.monotonic() > deadline:
                raise CallTimeoutError(
                    f"no engine connected in {seconds:g} s: {self.link.addresses}"
                )


@contextlib.contextmanager
def _running(command: str, addresses: Addresses) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a shell command in a process group of its own, and end the whole group afterwards."""
    names = ["handshake"] if addresses.handshake else ["input", "output"]
    given = {f"TS_WIRE_{name.upper()}": getattr(addresses, name) for name in names}
    with subprocess.Popen(
        command,
        shell=True,
        env=os.environ | given,
        stdin=subprocess.DEVNULL,
        stdout=_STANDARD_ERROR,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for number in signal.SIGTERM, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
