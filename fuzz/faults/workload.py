"""The callers. Each submits a batch of calls and streams, sees them end, and starts again."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ts_wire as w
from fuzz.faults import reading
from fuzz.faults.history import RANKS, Attempt, Journal, label_of
from fuzz.faults.waits import Awaiting, Blocking
from ts_wire import transport as t

_SHARE_IN_STEPS = 1 / 3

TIMEOUT_SECONDS = 1.0
HASTY_SECONDS = 0.01
DOOMED_TIMEOUT_SECONDS = 40.0


@dataclass(frozen=True)
class Habit:
    """What one caller submits in a batch.

    Attributes:
        tagged: Makes its tagged request. No other caller uses that type, so this one knows when
            resetting it is safe.
        lengths: Those that its streams may have.
    """

    tagged: Callable[[str], w.ControlRequest[Any]]
    tagged_calls: int
    named_calls: int
    streams: int
    lengths: tuple[int, ...]

    def batch(self, link: str) -> list[str]:
        # The internal link has no calls by name.
        named = self.named_calls if link == "gateway" else 0
        streams = self.streams + self.named_calls - named
        return ["tagged call"] * self.tagged_calls + ["named call"] * named + ["stream"] * streams


def _load(label: str) -> w.ControlRequest[Any]:
    return w.UpdateWeightFromDiskReqInput(model_path="/checkpoint", weight_version=label)


def _leave_group(label: str) -> w.ControlRequest[Any]:
    return w.DestroyWeightsUpdateGroupReqInput(group_name=label)


def _profile(label: str) -> w.ControlRequest[Any]:
    return w.ProfileReq(type=w.ProfileReqType.START_PROFILE, profile_id=label)


HABITS = [
    # The bulk of a run, in large batches because those cost the least.
    Habit(_profile, tagged_calls=2, named_calls=50, streams=350, lengths=(1, 1, 1, 2, 3)),
    # Whenever a fault strikes, a tagged call is in flight, and a stream that outlasts the fault.
    Habit(_load, tagged_calls=4, named_calls=1, streams=1, lengths=(2,)),
    Habit(_leave_group, tagged_calls=1, named_calls=1, streams=3, lengths=(15,)),
]


@dataclass
class Conditions:
    """What the nemesis has told the callers.

    Attributes:
        calm_since: When the last fault was over. None during one.
        is_doomed: The engines are out of reach, and stay so until every caller has given up.
    """

    calm_since: float | None = None
    is_doomed: bool = False
    is_interrupting: bool = False
    is_over: bool = False


@dataclass
class Caller:
    """One thread or task of the client's program.

    Attributes:
        served_since: When the last batch began in which nothing failed.
        doomed_submitted, doomed_ended: How far it is with its doomed batch.
    """

    client: t.Client | t.AsyncClient
    link: str
    habit: Habit
    waits: Blocking | Awaiting
    conditions: Conditions
    journal: Journal
    chance: random.Random
    served_since: float = 0.0
    doomed_submitted: bool = False
    doomed_ended: bool = False
    _abandoned_rids: list[str] = field(default_factory=list)

    async def run(self) -> None:
        kinds = full = self.habit.batch(self.link)
        while not self.conditions.is_over:
            started = time.monotonic()
            self.chance.shuffle(kinds)
            if self.conditions.is_doomed:
                await self._run_doomed_batch()
                continue
            batch = [self._submit_any(kind) for kind in kinds]
            if self.chance.random() < _SHARE_IN_STEPS:
                batch = await self._read_in_steps(batch)
            failures = [(each, await self._finish(each, handle)) for each, handle in batch]
            failures = [(each, error) for each, error in failures if _is_setback(each, error)]
            if not failures:
                self.served_since = started
            if any(_was_held_back(each, error) for each, error in failures):
                await self._reset_if_safe()
            # Operations that fail must not make up the bulk of a run.
            kinds = sorted(set(full)) if failures else full
            # Even with no pause, a task whose results were all ready has to let the others run.
            await self.waits.sleep(0.1 if failures else 0)

    async def _run_doomed_batch(self) -> None:
        """With these timeouts, nothing ends in time unless the client notices the loss itself."""
        kinds = sorted(set(self.habit.batch(self.link)))
        batch = [self._submit(kind, DOOMED_TIMEOUT_SECONDS) for kind in kinds]
        self.doomed_submitted = True
        if self.chance.random() < _SHARE_IN_STEPS:
            batch = await self._read_in_steps(batch)
        for attempt, handle in batch:
            attempt.is_doomed = True
            await self._finish(attempt, handle)
        self.doomed_ended = True
        while self.conditions.is_doomed:
            await self.waits.sleep(0.05)
        self.doomed_submitted = self.doomed_ended = False

    async def _reset_if_safe(self) -> None:
        """An engine's outputs keep their order. Once each rank has served a later stream on a
        sound network, the replies that are still owed will never come."""
        calm_since = self.conditions.calm_since
        probes = [self._submit("stream", TIMEOUT_SECONDS, rank=rank) for rank in range(RANKS)]
        for attempt, handle in probes:
            await self._finish(attempt, handle)
        is_calm = calm_since is not None and calm_since == self.conditions.calm_since
        if is_calm and all(attempt.outcome == "done" for attempt, _ in probes):
            self.client.reset(type(self.habit.tagged("")))

    def _submit_any(self, kind: str) -> tuple[Attempt, Any]:
        is_hasty = self.chance.random() < 0.01
        rid = None
        if kind == "stream" and self._abandoned_rids and self.chance.random() < 0.02:
            rid = self._abandoned_rids.pop(self.chance.randrange(len(self._abandoned_rids)))
        return self._submit(kind, HASTY_SECONDS if is_hasty else TIMEOUT_SECONDS, rid=rid)

    def _submit(
        self, kind: str, timeout: float, *, rank: int | None = None, rid: str | None = None
    ) -> tuple[Attempt, Any]:
        """Return the attempt with its handle, its exception, or None if it was given up at once."""
        attempt = self.journal.begin(kind, timeout)
        label = label_of(attempt.serial)
        request: Any
        if kind == "stream":
            attempt.length = self.chance.choice(self.habit.lengths) if rank is None else 1
            request = w.TokenizedGenerateReqInput(
                rid=rid or label,
                input_ids=[attempt.serial],
                sampling_params=w.SamplingParams(max_new_tokens=attempt.length),
                stream=True,
            )
            request = t.InferenceJob(request, None if rank is None else (rank,))
        elif kind == "named call":
            body = {"version": attempt.serial, "flush_cache": False, "weight_version": label}
            request = w.ControlCall(call_id=0, method="update_weights_from_mooncake", args=[body])
        else:
            request = self.habit.tagged(label)
        try:
            interrupter = self.waits.interrupter
            handle = interrupter.run(lambda: self.client.submit(request, timeout=timeout))
            return attempt, None if self._gives_up(attempt, handle) else handle
        except (Exception, KeyboardInterrupt) as error:
            return attempt, error

    async def _finish(self, attempt: Attempt, handle: Any) -> Exception | None:
        """See the attempt to its end, write that down, and return its error if it has one."""
        try:
            if isinstance(handle, BaseException):
                raise handle
            if handle is None:
                outcome = "abandoned"
            elif isinstance(handle, str):
                outcome = handle
            elif isinstance(handle, t.TokenStream):
                outcome = await self._read(attempt, handle)
            else:
                outcome = await self._wait(attempt, handle)
        except (KeyboardInterrupt, asyncio.CancelledError):
            outcome = "interrupted"
        except Exception as error:
            attempt.error = repr(error)
            attempt.replies = [_said(reply) for reply in getattr(error, "replies", ())]
            is_documented = isinstance(error, w.WireError)
            self.journal.end(attempt, type(error).__name__ if is_documented else "crashed")
            return error
        self.journal.end(attempt, outcome)
        return None

    async def _wait(self, call: Attempt, handle: t.ExecutionHandle[Any]) -> str:
        result = await reading.timed([call], self.waits.result(handle))
        call.success, call.replies = result.success, [_said(reply) for reply in result.replies]
        return "done"

    async def _read(self, attempt: Attempt, stream: t.TokenStream) -> str:
        if self.chance.random() < 0.5:
            return await reading.whole(self.waits, attempt, stream)
        gives_up = partial(self._gives_up, attempt, stream)
        return await reading.by_rows(self.waits, attempt, stream, gives_up)

    async def _read_in_steps(self, batch: list[tuple[Attempt, Any]]) -> list[tuple[Attempt, Any]]:
        """Read the batch's streams together. Return it with their outcomes or errors in place."""
        # Rows are told apart by id, and a reused one may be in the batch twice.
        by_rid = {each[1].rid: each for each in batch if isinstance(each[1], t.TokenStream)}
        outcomes: dict[int, str] = {}
        cut_short: BaseException | None = None
        try:
            await reading.in_steps(self.waits, self.client, [*by_rid.values()], outcomes)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError) as error:
            cut_short = error
        ended: dict[int, Any] = {}
        for attempt, stream in by_rid.values():
            # A stream that has failed raises its error when it is waited for.
            outcome = outcomes.get(attempt.serial, cut_short)
            ended[attempt.serial] = stream if outcome == "error" else outcome
        return [(attempt, ended.get(attempt.serial, handle)) for attempt, handle in batch]

    def _gives_up(self, attempt: Attempt, handle: t.TokenStream | t.ExecutionHandle[Any]) -> bool:
        if attempt.timeout != TIMEOUT_SECONDS or self.chance.random() > 0.01:
            return False
        if isinstance(handle, t.TokenStream):
            self._abandoned_rids = [*self._abandoned_rids[-50:], handle.rid]
        return self.waits.interrupter.run(handle.cancel)


def _said(reply: Any) -> tuple[bool, str]:
    return reply.success, reply.message


def _is_setback(attempt: Attempt, error: Exception | None) -> bool:
    """A hasty timeout is the caller's own doing, and so is a reused id that is refused."""
    is_own_doing = attempt.timeout == HASTY_SECONDS or isinstance(error, t.InvalidJobError)
    return error is not None and not is_own_doing


def _was_held_back(attempt: Attempt, error: Exception | None) -> bool:
    return attempt.kind == "tagged call" and isinstance(error, t.CallError) and not error.was_sent
