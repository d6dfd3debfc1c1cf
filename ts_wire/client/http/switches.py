"""What this client's pauses, resumes, aborts and loads have done to each worker over HTTP.

No route tells whether a worker is paused, and each request travels on its own connection, so two
can overtake each other. Three things follow.

- Aborting all requests is an `abort` pause and then a resume. That resume must not end a pause of
  ours. So a worker that we have paused gets only the first half, and while a resume or an abort is
  under way at a worker, our other switches wait for it.
- A stock frontend that fails to resume after such an abort, as it does while memory is released,
  admits no request until it is resumed again. So our next wake is followed by a resume.
- A request that got no answer may be carried out at any later time. It stays on record as
  *unanswered*, so that a swap does not vouch for a worker on which an old load may still land.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, final

from ts_wire.client.http.workers import Action, Visit
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.conventions import Outcome
from ts_wire.rules.states import Pause, Resume, Switch, Wake, WeightLoad

_REOPEN = (
    "If its memory is released, the frontend now admits no request, even after the wake, until it "
    "gets continue_generation. This client sends that after its own resume_memory_occupation."
)


class _Sending(NamedTuple):
    operation: type[ControlRequest[Any]]
    holds_others_back: bool


@final
class Switchboard:
    """Actions run on the link's thread. Any thread may call `unanswered` and `forget`."""

    def __init__(self, *, abort_route: Action, abort_pause: Action, resume: Action) -> None:
        self._abort_route, self._abort_pause, self._resume = abort_route, abort_pause, resume
        self._paused: set[str] = set()
        self._admitting_nothing: set[str] = set()
        self._under_way: defaultdict[str, dict[Visit, _Sending]] = defaultdict(dict)
        # What was sent on a connection that ended without the answer.
        self._lost: set[tuple[str, type[ControlRequest[Any]]]] = set()

    def following(self, request: ControlRequest[Any], post: Action) -> Action:
        """Return the action that posts the request, and keeps the records that it concerns."""
        operation = type(request)

        async def action(visit: Visit) -> Outcome:
            name = visit.worker.name
            if issubclass(operation, Switch):
                await self._take_turn(name)
            if operation is Pause:
                # Whatever the answer, some of its ranks may have paused.
                self._paused.add(name)
            with self._recording(visit, _Sending(operation, operation is Resume)):
                outcome = await post(visit)
            if not outcome.success or visit.is_over.is_set():
                return outcome
            if operation is Resume:
                self._paused.discard(name)
                self._admitting_nothing.discard(name)
            elif operation is Wake and name in self._admitting_nothing - self._paused:
                # It refuses this if a part of its memory is still released.
                await self.following(Resume(), self._resume)(visit)
            return outcome

        return action if isinstance(request, Switch | WeightLoad) else post

    async def abort_all(self, visit: Visit) -> Outcome:
        name = visit.worker.name
        await self._take_turn(name)
        stays_paused = name in self._paused
        with self._recording(visit, _Sending(Pause if stays_paused else Resume, True)):
            if stays_paused:
                return await self._abort_pause(visit)
            if not visit.worker.has_frontend:
                outcome = await self._abort_pause(visit)
                return await self._resume(visit) if outcome.success else outcome
            outcome = await self._abort_route(visit)
        if outcome.success:
            return outcome
        self._admitting_nothing.add(name)
        return Outcome(False, f"{outcome.message} {_REOPEN}")

    def listens_to(self, visits: Iterable[Visit]) -> bool:
        """Return whether one of these visits waits for an answer that would settle a record."""
        return any(each.was_sent and each in self._under_way[each.worker.name] for each in visits)

    def unanswered(self) -> list[tuple[str, type]]:
        waiting = [
            (name, sending.operation)
            for name, visits in self._under_way.copy().items()
            for visit, sending in visits.copy().items()
            if visit.was_sent
        ]
        return [*waiting, *self._lost.copy()]

    def forget(self, reply_type: type[ControlOutput] | None) -> int:
        """Take what ended calls left unanswered for lost for good, and return how much that was."""
        forgotten = {
            each for each in self._lost.copy() if reply_type in (None, each[1].reply_type())
        }
        self._lost -= forgotten
        count = len(forgotten)
        for visits in self._under_way.copy().values():
            for visit, (operation, _) in visits.copy().items():
                if visit.is_over.is_set() and reply_type in (None, operation.reply_type()):
                    count += visits.pop(visit, None) is not None
        return count

    async def _take_turn(self, name: str) -> None:
        while ahead := [
            visit
            for visit, sending in self._under_way[name].copy().items()
            if sending.holds_others_back and not visit.is_over.is_set()
        ]:
            await ahead[0].is_over.wait()

    @contextlib.contextmanager
    def _recording(self, visit: Visit, sending: _Sending) -> Iterator[None]:
        visits = self._under_way[visit.worker.name]
        visits[visit] = sending
        try:
            yield
        except BaseException:
            if visit.was_sent and visit in visits:
                self._lost.add((visit.worker.name, sending.operation))
            raise
        finally:
            visits.pop(visit, None)
