"""Plays generated sequences until the engine fails, and saves the shortest that makes it."""

import contextlib
import dataclasses
import functools
import itertools
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ts_wire.capture import CapturedMessage, RecordingWriter
from ts_wire.observer.breaches import Breach
from ts_wire.protocol.errors import CallError
from ts_wire.testing.check import playback, shrinking
from ts_wire.testing.check.exchange import HaltError
from ts_wire.testing.check.playback import PlayStep
from ts_wire.testing.check.report import Verdict
from ts_wire.testing.check.rig import Rig
from ts_wire.testing.check.sequences import ID_PREFIX, PROBE, MessageKind, Sequences
from ts_wire.text import counted

_MOST_REQUESTS_SHOWN = 16


class Failure(NamedTuple):
    """A play that went wrong: its steps, its gravest breach, and its messages up to that."""

    steps: Sequence[PlayStep]
    breach: Breach
    messages: dict[int, CapturedMessage]


class _OutOfTriesError(Exception):
    """The time for shrinking is up, or the engine cannot be had again."""


class Fuzzer:
    """Each sequence leaves the engine restored, so that most failures need only their own."""

    def __init__(
        self, rig: Rig, seed: int, kinds: Collection[MessageKind], shrink_seconds: float
    ) -> None:
        assert rig.frontend is not None
        self._rig, self._seed, self._shrink_seconds = rig, seed, shrink_seconds
        self._sequences = Sequences(rig.frontend, seed, kinds)
        self._culprits: set[str] = set()

    def run(self, count: int, path: Path, keeps_going: bool) -> Iterator[Verdict]:
        first_of_life, has_failed, sent = 0, False, 0
        for number in range(count):
            steps = self._steps(number)
            sent += len(steps)
            if (failure := self._play(steps)) is None:
                continue
            failure = self._shrunk(failure, range(first_of_life, number))
            yield self._saved(failure, number, path)
            first_of_life, has_failed = number + 1, True
            self._culprits |= {step.label for step in failure.steps} - {"", PROBE}
            if not keeps_going or not self._revive():
                return
        if not has_failed:
            text = f"{counted(count, 'sequence')} of {counted(sent, 'request')} in all"
            yield Verdict("fuzz", "kept", f"{text}, with the seed {self._seed}.")

    def _steps(self, number: int) -> list[PlayStep]:
        return [step for step in self._sequences.make(number) if step.label not in self._culprits]

    def _play(self, steps: Sequence[PlayStep]) -> Failure | None:
        frontend = self._rig.frontend
        assert frontend is not None
        frontend.transcript.clear()
        prefix = b"fuzz-" + secrets.token_hex(4).encode()
        renamed = [
            dataclasses.replace(step, frames=[f.replace(ID_PREFIX, prefix) for f in step.frames])
            for step in steps
        ]
        last_step, has_halted = None, False
        try:
            long_jobs = playback.send_steps(frontend, renamed)
            last_step = frontend.count
            playback.settle(frontend, long_jobs)
        except HaltError:
            has_halted = True
        breaches, frontend.breaches = frontend.breaches, []
        if not breaches:
            return None
        # What ended the play is graver than what only happened along the way.
        breach = breaches[-1] if has_halted else breaches[0]
        # A replay settles the engine in its own way, so what we sent to that end is not kept.
        end = last_step or frontend.count
        end = end if has_halted and last_step else max(end, breach.index)
        messages = {index: each for index, each in frontend.transcript.items() if index <= end}
        if has_halted and (frontend.is_dead or self._rig.settings.start is not None):
            self._rig.is_usable = False
        elif has_halted:
            self._rig.restore()
            frontend.breaches.clear()
        return Failure(steps, breach, messages)

    def _revive(self, *, always: bool = False) -> bool:
        if (always or not self._rig.is_usable) and self._rig.settings.start is not None:
            with contextlib.suppress(CallError):
                self._rig.connect()
        return self._rig.is_usable

    def _shrunk(self, failure: Failure, earlier: range) -> Failure:
        best, deadline = failure, time.monotonic() + self._shrink_seconds

        def fails(steps: Sequence[PlayStep], *, when_fresh: bool = False) -> bool:
            nonlocal best
            if time.monotonic() >= deadline or not self._revive(always=when_fresh):
                raise _OutOfTriesError
            found = self._play(steps)
            if found is None or found.breach.rule != failure.breach.rule:
                return False
            best = found
            return True

        with contextlib.suppress(_OutOfTriesError):
            shrinking.simplify(
                shrinking.shrink(failure.steps, fails), self._rig.link.is_gateway, fails
            )
            if self._rig.settings.start is not None and not fails(best.steps, when_fresh=True):
                # It needs something that other steps left behind, so every try must start afresh.
                best = failure
                history = [*itertools.chain(*map(self._steps, earlier)), *failure.steps]
                if fails(history, when_fresh=True):
                    shrinking.shrink(history, functools.partial(fails, when_fresh=True))
        return best

    def _saved(self, failure: Failure, number: int, wanted: Path) -> Verdict:
        names = (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2))
        path = next(each for each in itertools.chain([wanted], names) if not each.exists())
        with RecordingWriter(path) as recording:
            for message in failure.messages.values():
                recording.write(message)
        # The numbers become those of the recording.
        position = {index: at for at, index in enumerate(failure.messages, 1)}
        messages = {position[index]: each for index, each in failure.messages.items()}
        requests = [at for at, each in messages.items() if each.sender == "frontend"]
        evidence = [position[index] for index in failure.breach.evidence if index in position]
        breach = dataclasses.replace(
            failure.breach,
            index=position.get(failure.breach.index, requests[-1]),
            evidence=tuple(sorted({*evidence, *requests[-_MOST_REQUESTS_SHOWN:]})),
        )
        labels = [step.label for step in failure.steps if step.label not in ("", PROBE)]
        text = (
            f"Sequence {number + 1:,} of the seed {self._seed}, cut to "
            f"{counted(len(requests), 'request')}"
            f"{', with ' if labels else ''}{' and '.join(dict.fromkeys(labels[:8]))}."
        )
        return Verdict("fuzz", "broken", text, [breach], messages, path)
