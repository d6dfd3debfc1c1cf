"""`EngineCheck`, which `ts-wire check` runs too."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import final

from ts_wire.capture import Capture, RecordingWriter
from ts_wire.protocol.errors import ClosedError, MisuseError
from ts_wire.sockets.addresses import LOOPBACK, beside
from ts_wire.testing.check import playback
from ts_wire.testing.check.exchange import HaltError
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.fuzzing import Fuzzer
from ts_wire.testing.check.recorded import recorded_steps
from ts_wire.testing.check.report import CheckReport, Verdict
from ts_wire.testing.check.rig import Rig, Settings, Starter, check_name
from ts_wire.testing.check.scenarios import SCENARIOS, SkipError
from ts_wire.testing.check.sequences import KINDS, MessageKind
from ts_wire.text import counted
from ts_wire.transport import Addresses

TIMEOUT, CONNECT_TIMEOUT, SHRINK_SECONDS = 10.0, 120.0, 600.0
_GONE = "the engine has died, or no longer runs jobs"


@final
class EngineCheck:
    """Takes the place of a frontend, and finds out whether an engine keeps the rules.

    Make one with `internal` or `gateway`, and close it. Both take:

    Args:
        start: Starts the engine, at first and again after the fuzzer has killed it: a shell
            command, or a function from `addresses` to a context manager. Or start it yourself.
        bind_after: Leave the addresses free until the command has printed this text.
        engines: How many ranks there are. By default it is worked out.
        revision: `release-0.1.1` or `revision-1`. By default it is worked out.
        max_model_len: The gateway link's engines register it.
        timeout: The seconds of silence after which the engine owes an answer.
        connect_timeout: The seconds that it may take to connect.

    Attributes:
        on_verdict: Is called with each verdict as soon as it is reached.

    `run`, `fuzz` and `replay` raise a `CallError` if no engine connects.
    """

    def __init__(self, rig: Rig) -> None:
        self.on_verdict: Callable[[Verdict], object] = lambda verdict: None
        self._rig = rig
        self._is_closed = False

    @classmethod
    def internal(
        cls,
        *,
        input: str = LOOPBACK,
        output: str = LOOPBACK,
        start: Starter | None = None,
        bind_after: str | None = None,
        engines: int | None = None,
        revision: str | None = None,
        max_model_len: int | None = None,
        timeout: float = TIMEOUT,
        connect_timeout: float = CONNECT_TIMEOUT,
    ) -> "EngineCheck":
        """Bind the internal link."""
        settings = Settings(
            start, bind_after, engines, revision, max_model_len, timeout, connect_timeout
        )
        return cls(Rig(Addresses(input, output), settings))

    @classmethod
    def gateway(
        cls,
        *,
        handshake: str = LOOPBACK,
        start: Starter | None = None,
        bind_after: str | None = None,
        engines: int | None = None,
        revision: str | None = None,
        max_model_len: int | None = None,
        timeout: float = TIMEOUT,
        connect_timeout: float = CONNECT_TIMEOUT,
    ) -> "EngineCheck":
        """Bind the gateway link."""
        settings = Settings(
            start, bind_after, engines, revision, max_model_len, timeout, connect_timeout
        )
        return cls(Rig(Addresses(beside(handshake), beside(handshake), handshake), settings))

    @property
    def addresses(self) -> Addresses:
        """Where the engine connects, with wildcards filled in."""
        return self._rig.link.addresses

    def run(
        self,
        *scenarios: str,
        skip: Collection[str] = (),
        save: str | os.PathLike[str] | None = None,
    ) -> CheckReport:
        """Play the named scenarios, or all. The engine ends up awake, unpaused and unchanged.

        Args:
            save: Write the whole conversation there, as a recording.
        """
        for name in [*scenarios, *skip]:
            check_name("scenario", name, SCENARIOS)
        plays = [
            partial(_skipped, name, "on request")
            if name in skip
            else partial(self._play, name, SCENARIOS[name].summary, SCENARIOS[name].play)
            for name in scenarios or SCENARIOS
        ]
        with contextlib.nullcontext() if save is None else RecordingWriter(save) as recording:
            report = self._report(plays)
            if recording is not None:
                for message in self._frontend.transcript.values():
                    recording.write(message)
        return report

    def fuzz(
        self,
        sequences: int,
        *,
        seed: int = 0,
        kinds: Collection[MessageKind] = KINDS,
        save: str | os.PathLike[str] | None = None,
        keep_going: bool = False,
        shrink_seconds: float = SHRINK_SECONDS,
    ) -> CheckReport:
        """Send generated sequences of requests. This may kill the engine.

        Args:
            kinds: Some of `sensible`, `extreme` and `damaged`.
            save: Where a failing sequence goes; by default `fuzz-SEED.tswire`. A number is added
                to a name that is taken.
            keep_going: Go on after a failure, without the odd value that caused it.
            shrink_seconds: The most time to spend on making each failure shorter.
        """
        for kind in kinds:
            check_name("kind of message", kind, KINDS)
        if sequences < 1 or not kinds:
            raise MisuseError("fuzzing needs at least one sequence, and one kind of message")
        path = Path(f"fuzz-{seed}.tswire" if save is None else save)
        if not os.access(path.parent, os.W_OK) or not path.name:
            raise MisuseError(f"a failure could not be saved as {str(path)!r}: no writable folder")

        def verdicts() -> Iterable[Verdict]:
            if not self._rig.is_usable:
                return _skipped("fuzz", _GONE)
            return Fuzzer(self._rig, seed, kinds, shrink_seconds).run(sequences, path, keep_going)

        return self._report([verdicts])

    def replay(self, source: str | os.PathLike[str]) -> CheckReport:
        """Send a recording's or capture's requests again, loads too, and judge the answers.

        Raises:
            MisuseError: It is damaged, has no requests, or is of another link or protocol.
        """
        steps = recorded_steps(Capture(source), self._rig.link.is_gateway)

        def replay(frontend: Frontend) -> None:
            playback.settle(frontend, playback.send_steps(frontend, steps))

        text = f"{counted(len(steps), 'request')} of {os.fspath(source)!r}."
        return self._report([partial(self._play, "replay", text, replay)])

    def close(self) -> None:
        """Free the addresses, and end an engine that `start` started."""
        if not self._is_closed:
            self._is_closed = True
            self._rig.close()

    def __enter__(self) -> "EngineCheck":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _frontend(self) -> Frontend:
        assert self._rig.frontend is not None
        return self._rig.frontend

    def _report(self, plays: Iterable[Callable[[], Iterable[Verdict]]]) -> CheckReport:
        if self._is_closed:
            raise ClosedError("this check is closed")
        rig, verdicts = self._rig, []
        try:
            if rig.frontend is None or (not rig.is_usable and rig.settings.start is not None):
                verdicts.append(rig.connect())
                self.on_verdict(verdicts[0])
            elif not rig.is_usable:
                raise ClosedError(_GONE)
            for verdict in (verdict for play in plays for verdict in play()):
                verdicts.append(verdict)
                self.on_verdict(verdict)
        except KeyboardInterrupt:
            if rig.frontend is not None and not rig.link.is_closed:
                rig.frontend.let_go()
            raise
        frontend = self._frontend
        revision = frontend.observer.reporter.revision
        return CheckReport(
            "gateway" if rig.link.is_gateway else "internal",
            frontend.rank_count,
            None if revision is None else revision.name,
            verdicts,
        )

    def _play(self, name: str, text: str, play: Callable[[Frontend], None]) -> list[Verdict]:
        if not self._rig.is_usable:
            return _skipped(name, _GONE)
        excuse = None
        try:
            play(self._frontend)
        except SkipError as error:
            excuse = str(error)
        except HaltError:
            pass
        self._rig.restore()
        verdict = self._rig.verdict(name, text)
        return [verdict] if excuse is None or verdict.breaches else _skipped(name, excuse)


def _skipped(name: str, reason: str) -> list[Verdict]:
    return [Verdict(name, "skipped", reason)]
