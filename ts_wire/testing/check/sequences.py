"""Generates the fuzzer's sequences of sensible, extreme and damaged requests."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Literal, TypeAlias

from ts_wire.errors import WireError
from ts_wire.frames import Abort
from ts_wire.messages import control
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.protocol.methods import body_of, method_of, request_of
from ts_wire.rules.states import Pause, Release, Resume, Wake
from ts_wire.testing.check import oddities, reading
from ts_wire.testing.check.frontend import NO_SUCH_METHOD, Frontend
from ts_wire.testing.check.jobs import plain_job, prompt_of
from ts_wire.testing.check.playback import Milestone, PlayStep
from ts_wire.testing.generation.choices import SeededChoices, rarely
from ts_wire.testing.generation.damage import damage

MessageKind: TypeAlias = Literal["sensible", "extreme", "damaged"]
KINDS: tuple[MessageKind, ...] = ("sensible", "extreme", "damaged")
# Each id starts with this. Every play swaps it for one, as long, that is new to the engine.
ID_PREFIX = b"fuzz-00000000"
PROBE = "probe"
_MOST_MESSAGES = 8
# A sequence's steps are numbered apart from those of all others, and so are its calls.
_STEPS_OF_A_SEQUENCE = 1000
_OPERATIONS: list[ControlRequest[Any]] = [
    *(Pause(mode="keep"), Pause(mode="wait"), Pause(mode="abort"), Resume(), Resume()),
    *(Release(tags=["kv_cache"]), Wake(), Wake(tags=["kv_cache"])),
    *(control.FlushCacheReqInput(), control.IsSleepingReqInput(), control.GetInternalStateReq()),
]
_ODD_CALLS: list[tuple[str, list[Any]]] = [
    *(("", []), (NO_SUCH_METHOD, [{}]), ("is_paused", []), ("continue_generation", [1, 2])),
    *(("pause_generation", [body]) for body in ({"mode": "x"}, {"mode": 1}, {"x": None}, "wait")),
    *(("flush_cache", [timeout]) for timeout in (-1, 0.0, "x")),
    *(("resume_memory_occupation", [{"tags": tags}]) for tags in ("kv_cache", [1])),
    *(("update_weights_from_distributed", []), ("init_weights_update_group", [{"backend": 1}])),
]
# A label, and the frames for each engine that gets them.
_Message: TypeAlias = tuple[str, dict[int | None, list[bytes]]]


class Sequences:
    """The same seed and number give the same sequence, for one shape of engine.

    Chance alone would take long to try every odd value of every field. So they also form a shuffled
    deck, and each sequence plays the next card.
    """

    def __init__(self, frontend: Frontend, seed: int, kinds: Collection[MessageKind]) -> None:
        self._frontend, self._seed = frontend, seed
        self._kinds = [kind for kind in KINDS if kind in kinds]
        self._is_gateway = frontend.link.is_gateway
        self._twists = oddities.twists(frontend.max_model_len)
        cards = {twist.label: twist for twists in self._twists for twist in twists}
        shuffler = SeededChoices(seed)
        self._deck = sorted(cards.values(), key=lambda _: shuffler.integer(0, 999_999))

    def make(self, number: int) -> list[PlayStep]:
        self._choices = choices = SeededChoices(self._seed * 1_000_003 + number)
        self._first = self._next = number * _STEPS_OF_A_SEQUENCE
        self._jobs: list[tuple[str, int | None]] = []
        steps: list[PlayStep] = []
        waits: list[Milestone] = []
        positions = range(choices.integer(1, _MOST_MESSAGES))
        card_at = choices.pick(positions) if "extreme" in self._kinds else None
        for position in positions:
            if position == card_at:
                messages = [self._twisted_job(self._deck[number % len(self._deck)])]
            elif "sensible" in self._kinds and rarely(choices, 2):
                # Odd messages matter most in the states that sensible ones lead to.
                messages = [self._message("sensible")]
            else:
                messages = [self._message(choices.pick(self._kinds))]
            # Without a probe, the next message may reach the engine in the same batch.
            is_probed = not rarely(choices, 3)
            messages += self._probe() if is_probed else []
            first = len(steps)
            for label, copies in messages:
                for engine, frames in copies.items():
                    steps.append(PlayStep(self._first + len(steps), frames, engine, waits, label))
                    waits = []
            if is_probed:
                waits = [Milestone(step.number, "begun") for step in reversed(steps[first:])]
        return steps

    def _message(self, kind: MessageKind) -> _Message:
        choices = self._choices
        is_operation = self._frontend.takes_control and rarely(choices, 2 + (kind != "sensible"))
        if kind == "extreme":
            return self._odd_operation() if is_operation else self._odd_job()
        if is_operation:
            copies = self._operation(choices.pick(_OPERATIONS))
        elif self._jobs and rarely(choices, 4):
            rid, engine = choices.pick(self._jobs)
            copies = {engine: self._frames(Abort([rid]))}
        else:
            job, engine = self._job()
            copies = {engine: self._frames(job)}
        if kind == "sensible":
            return "", copies
        engine = choices.pick(list(copies))
        return "a damaged message", {engine: self._damaged(copies[engine])}

    def _job(self) -> tuple[TokenizedGenerateReqInput, int | None]:
        choices, rid = self._choices, f"{ID_PREFIX.decode()}-{self._new_number()}"
        job = plain_job(
            rid,
            choices.pick((1, 2, 5, 12, 12, 100)),
            temperature=choices.pick((0.0, 0.7, 1.0)),
            top_k=choices.pick((-1, 20)),
            top_p=choices.pick((1.0, 0.9)),
            ignore_eos=rarely(choices, 2),
            stop_token_ids=choices.pick((None, None, [4, 5, 6, 7])),
        )
        # Jobs of the same length share a prompt, and so their cache.
        job.input_ids = prompt_of("fuzz", choices.pick((1, 3, 6, 17, 33)))
        job.stream, job.return_logprob = not rarely(choices, 4), rarely(choices, 4)
        engine = choices.pick(self._frontend.engines)
        self._jobs.append((rid, engine))
        return job, engine

    def _odd_job(self) -> _Message:
        choices = self._choices
        if rarely(choices, 16):
            rids = [f"{ID_PREFIX.decode()}-unknown", ""]
            abort = Abort(choices.pick([rids, []] if self._is_gateway else [rids, rids[1:]]))
            return "an abort of nothing", {self._frontend.engine_of(0): self._frames(abort)}
        if self._jobs and rarely(choices, 4):
            rid, engine = choices.pick(self._jobs)
            job = dataclasses.replace(self._job()[0], rid=rid)
            return "an id that was used before", {engine: self._frames(job)}
        return self._twisted_job(choices.pick(choices.pick(self._twists)))

    def _twisted_job(self, twist: oddities.Twist) -> _Message:
        job, engine = self._job()
        # Several fields count only for a job that streams, or that wants log probabilities.
        job.stream = True
        job.return_logprob |= "logprob" in twist.field
        return twist.label, {engine: self._frames(twist.applied_to(job))}

    def _odd_operation(self) -> _Message:
        if self._frontend.takes_calls and rarely(self._choices, 2):
            method, args = self._choices.pick(_ODD_CALLS)
            return f"an odd call of {method!r}", self._calls(method, args)
        label, request = self._choices.pick(oddities.odd_operations())
        return label, self._operation(request)

    def _operation(self, request: ControlRequest[Any]) -> dict[int | None, list[bytes]]:
        frontend, method = self._frontend, method_of(request)
        is_by_name = not frontend.takes_tagged or rarely(self._choices, 2)
        # A refused flush by name is tried again for seconds, which would only slow the run.
        is_slow = method.takes_timeout and frontend.takes_tagged
        if frontend.takes_calls and is_by_name and method.is_served and not is_slow:
            return self._calls(method.name, [body] if (body := body_of(request)) else [])
        return dict.fromkeys(frontend.engines, self._frames(request))

    def _calls(self, method: str, args: list[Any]) -> dict[int | None, list[bytes]]:
        return {
            engine: self._frames(ControlCall(call_id=self._new_number(), method=method, args=args))
            for engine in self._frontend.engines
        }

    def _probe(self) -> Iterator[_Message]:
        if self._frontend.takes_tagged:
            yield PROBE, self._operation(control.IsSchedulerPausedReqInput())
        elif self._frontend.takes_calls:
            yield PROBE, self._calls(NO_SUCH_METHOD, [])
        else:
            rid = f"{ID_PREFIX.decode()}-{self._new_number()}"
            engine = self._choices.pick(self._frontend.engines)
            yield PROBE, {engine: self._frames(plain_job(rid, 1))}

    def _damaged(self, frames: list[bytes]) -> list[bytes]:
        choices = self._choices
        type_byte, rest = (frames[:1], frames[1:]) if self._is_gateway else ([], frames)
        while True:
            if type_byte and rarely(choices, 6):
                other = choices.pick((b"", b"\x00", b"\x01", b"\x02", b"\xff", b"\x00\x00"))
                damaged = choices.pick([[other, *rest], type_byte, rest, [*frames, b"x"]])
            else:
                damaged = [*type_byte, *damage(choices, rest)]
            if oddities.is_harmless(self._meaning_of(damaged)):
                return damaged

    def _meaning_of(self, frames: list[bytes]) -> object:
        request = reading.request_in(frames, self._is_gateway)
        if not isinstance(request, ControlCall):
            return request
        try:
            return request_of(request)
        except WireError:
            # An engine might skip what it cannot read, and so release everything.
            return Release() if request.method == method_of(Release()).name else None

    def _frames(self, request: reading.SchedulerInput) -> list[bytes]:
        return reading.frames_of(request, self._is_gateway)

    def _new_number(self) -> int:
        self._next += 1
        return self._next
