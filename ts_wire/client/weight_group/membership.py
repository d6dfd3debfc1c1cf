"""Makes, watches and ends a weight group. The trainer is rank 0, and the workers follow it.

A collective waits for every member. If one engine refuses or dies, the trainer and the other
engines would wait with it, and the call would never end. So we watch the call while the collective
runs, and break the group up at the first failure. The next swap makes a new one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from time import monotonic
from typing import Any

from torch import Tensor

from ts_wire.client.clients import AsyncClient, Client
from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Waiting
from ts_wire.client.session.pending import Pending
from ts_wire.client.swap import start_call
from ts_wire.client.swap_report import (
    Answer,
    Engine,
    SwapError,
    answers_in,
    swap_error,
)
from ts_wire.client.weight_group.channel import Channel, checked_backend
from ts_wire.client.weight_group.workers import Ranks, shares_of
from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol.arguments import integer, seconds
from ts_wire.protocol.errors import CallCancelledError, CallError, MisuseError
from ts_wire.text import quoted

_POLL_SECONDS = 0.002
# How long the other engines have to answer, once one has failed.
_GRACE_SECONDS = 2.0
# How long the trainer's part of a collective may take after every engine has finished its own.
_LAG_SECONDS = 20.0


class Membership:
    """The group of a client's engines, if there is one. `WeightGroup` explains the arguments."""

    def __init__(
        self,
        client: Client | AsyncClient,
        waiting: Waiting,
        address: str,
        port: int,
        ranks: Ranks,
        backend: str | None,
        name: str,
        timeout: float,
    ) -> None:
        if not isinstance(address, str) or address in ("", "0.0.0.0", "::"):
            raise MisuseError(f"address is where engines reach this host, not {quoted(address)}")
        self._client, self._waiting = client, waiting
        self._address, self._port = address, integer("port", port, 0, 65_535)
        self._ranks, self._backend, self._name = ranks, checked_backend(backend), name
        self._timeout = seconds(timeout, 0)
        self._destroy = control.DestroyWeightsUpdateGroupReqInput(group_name=name)
        self._channel: Channel | None = None
        # Which processes the engines were when they joined.
        self._members: object = None
        # The call that tells them to leave a group that was broken up, until it is waited for.
        self._leaving: list[Pending] = []

    async def join(self) -> None:
        """Make the group, unless there is one and its engines are still the same."""
        carrier = self._client._carrier
        if self._channel is not None and self._members == carrier.incarnations:
            return
        # This waits, because over HTTP the old group's end could otherwise overtake the new join.
        await self._leave(self._timeout)
        # This ends any group that a crashed trainer has left behind, and finds out who is there.
        answers, problem = await self._answers([self._start(self._destroy, None)], self._timeout)
        if problem is not None or not answers:
            raise _error("not every engine could be reached", answers, problem) from problem
        self._members, engines = carrier.incarnations, [each.engine for each in answers]
        shares = shares_of(engines, self._ranks, carrier.registrations)
        size, offset, calls = 1 + sum(each.ranks for each in shares), 1, []
        channel = self._channel = Channel(self._address, self._port, self._backend)
        try:
            for share in shares:
                request = control.InitWeightsUpdateGroupReqInput(
                    master_address=self._address,
                    master_port=channel.port,
                    rank_offset=offset,
                    world_size=size,
                    group_name=self._name,
                    backend=self._backend,
                )
                calls.append(self._start(request, share.engines))
                offset += share.ranks
            failure = None
            try:
                if await self._watch(channel.join(self._name, size), calls):
                    return
            except Exception as error:
                failure = error
            answers, problem = await self._answers(calls, _GRACE_SECONDS)
            silent = Counter(engines) - Counter(each.engine for each in answers)
            answers += [Answer(each, "silent", "no answer") for each in silent.elements()]
            reason = f"not all of its {size} ranks met at {self._address}, port {channel.port}"
            raise _error(reason, answers, failure or problem) from failure or problem
        except BaseException:
            for call in calls:
                carrier.cancel(call)
            self.break_up()
            raise

    async def broadcast(self, tensors: Sequence[Tensor], load: Pending) -> None:
        """Send the tensors of a load. This returns early if the load has failed."""
        assert self._channel is not None
        is_sent = False
        try:
            is_sent = await self._watch(self._channel.broadcast(tensors), [load])
        finally:
            if not is_sent:
                # This frees the engines that still wait for tensors, so that they can answer.
                self.break_up()

    async def _watch(self, collective: Future[None], calls: Sequence[Pending]) -> bool:
        """Wait for the collective and the calls, or return False as soon as a call has failed."""
        deadline = math.inf
        while True:
            # This is read first, since only a call that is done has its whole outcome.
            are_engines_done = all(call.is_done for call in calls)
            if any(call.has_failed() for call in calls):
                return False
            if collective.done():
                collective.result()
                if are_engines_done:
                    return True
            elif are_engines_done:
                deadline = min(deadline, monotonic() + min(_LAG_SECONDS, self._timeout))
                if monotonic() > deadline:
                    raise TimeoutError("every engine said yes, but some rank took no part")
            await self._waiting.sleep(_POLL_SECONDS)

    def break_up(self) -> None:
        """Tell the engines to leave, and leave without waiting for them."""
        channel, self._channel = self._channel, None
        if channel is not None:
            # A call that names a dead engine of the gateway link would be sent to nobody.
            self._leaving = [self._start(self._destroy, list(self._client.registrations) or None)]
            channel.close()

    async def _leave(self, limit: float) -> list[str]:
        """End the group, and return what went wrong with that."""
        self.break_up()
        calls, self._leaving = self._leaving, []
        answers, problem = await self._answers(calls, limit)
        refusals = [each.message for each in answers if each.verdict == "no"]
        return refusals if problem is None else [*refusals, str(problem)]

    async def close(self, *, is_failing: bool) -> None:
        """A failure that was raised already is not hidden behind a second one, or kept waiting."""
        if is_failing or self._channel is None:
            await self._leave(_GRACE_SECONDS)
        elif troubles := await self._leave(self._timeout):
            raise CallError(f"not every engine has left the weight group: {' | '.join(troubles)}")

    def _start(self, request: ControlRequest[Any], engines: Sequence[Engine] | None) -> Pending:
        client = self._client
        return start_call(client._carrier, client._link, request, self._timeout, engines)

    async def _answers(
        self, calls: Sequence[Pending], limit: float
    ) -> tuple[list[Answer], CallError | None]:
        """Give the calls `limit` seconds. Return their answers, and the first error among them."""
        carrier, waiting, deadline = self._client._carrier, self._waiting, monotonic() + limit
        answers, problem = list[Answer](), None
        for call in calls:
            while not call.is_done and monotonic() < deadline:
                await waiting.sleep(_POLL_SECONDS)
            if call.timeout > limit:
                carrier.cancel(call)
            try:
                answers += answers_in(await waiting.result(ExecutionHandle(carrier, call)), ())
            except CallError as error:
                answers += answers_in(error, ())
                problem = problem or error
        if self._client._link == "internal":
            answers = [each._replace(engine=None) for each in answers]
        return answers, problem


def _error(reason: str, answers: Sequence[Answer], cause: Exception | None) -> SwapError:
    fleet = [each.status("old", is_paused=False) for each in answers]
    is_ours = cause is None or isinstance(cause, CallCancelledError)
    return swap_error("group", reason if is_ours else f"{reason}: {cause}", fleet)
