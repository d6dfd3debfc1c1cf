"""A weight group: the trainer is rank 0, and each worker's processes follow it.

A collective waits for every member. If one engine refuses or dies, the trainer and the other
engines would wait with it, and the call would never end. So we watch the call while the collective
runs, and break the group up at the first failure. The next swap makes a new one.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias, final

from ts_wire.client.clients import AsyncClient, Client
from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Blocking, Suspending, run_blocking
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import CallResult
from ts_wire.client.swap import start_call
from ts_wire.client.swap_loads import PauseMode
from ts_wire.client.swap_report import (
    Answer,
    Engine,
    SwapError,
    answers_in,
    swap_error,
)
from ts_wire.client.weight_group.workers import Ranks, shares_of
from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol.arguments import integer, seconds
from ts_wire.protocol.errors import CallCancelledError, CallError, MisuseError
from ts_wire.text import quoted

if TYPE_CHECKING:
    from torch import Tensor

    from ts_wire.client.weight_group.channel import Channel

NamedTensors: TypeAlias = "Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"

_POLL_SECONDS = 0.002
# How long the other engines have to answer, once one has failed.
_GRACE_SECONDS = 2.0
# How long the trainer's part of a collective may take after every engine has finished its own.
_LAG_SECONDS = 20.0


class _BaseGroup:
    _waiting: type[Blocking | Suspending]
    _client_type: type[Client | AsyncClient]

    def __init__(
        self,
        client: Client | AsyncClient,
        address: str,
        *,
        ranks: Ranks = None,
        port: int = 0,
        backend: str | None = None,
        name: str = "weight_update_group",
        bucket_bytes: int = 1 << 29,
        timeout: float = 300.0,
    ) -> None:
        # Only those who make a group pay for loading torch.
        from ts_wire.client.weight_group.channel import checked_backend

        if not isinstance(client, self._client_type):
            wanted, got = self._client_type.__name__, type(client).__name__
            raise MisuseError(f"{type(self).__name__} goes with {wanted}, not with {got}")
        if not isinstance(address, str) or address in ("", "0.0.0.0", "::"):
            raise MisuseError(f"address is where engines reach this host, not {quoted(address)}")
        self._client, self._address, self._name = client, address, name
        self._ranks, self._backend = ranks, checked_backend(backend)
        self._port = integer("port", port, 0, 65_535)
        self._bucket_bytes = integer("bucket_bytes", bucket_bytes, 1, 1 << 62)
        self._timeout = seconds(timeout, 0)
        self._destroy = control.DestroyWeightsUpdateGroupReqInput(group_name=name)
        self._channel: Channel | None = None
        # Which processes the engines were when they joined.
        self._members: object = None
        # The call that tells them to leave a group that was broken up, until it is waited for.
        self._leaving: list[Pending] = []
        self._in_use = threading.Lock()

    async def _swap(
        self, weights: object, version: str, pause: PauseMode, timeout: float | None
    ) -> CallResult[Any]:
        from ts_wire.client.weight_group.buckets import Buckets

        template = control.UpdateWeightsFromDistributedReqInput(
            names=[],
            dtype_names=[],
            shapes=[],
            group_name=self._name,
            flush_cache=pause != "keep",
            weight_version=version,
        )
        if not isinstance(version, str) or not version:
            raise MisuseError(f"version is a label such as '400', not {quoted(version)}")
        buckets = Buckets(weights, self._bucket_bytes, template)

        async def send(_: object, handle: ExecutionHandle[Any]) -> None:
            channel, is_sent = self._channel, False
            assert channel is not None
            try:
                is_sent = await self._watch(channel.broadcast(buckets.tensors), [handle._call])
            finally:
                if not is_sent:
                    # This frees the engines that still wait for tensors, so that they can answer.
                    self._break_up()

        if not self._in_use.acquire(blocking=False):
            raise MisuseError("another swap is under way")
        try:
            await self._join()
            return await self._client._swap(buckets, send, pause, timeout, self._waiting())
        except MisuseError:
            raise
        except BaseException:
            self._break_up()
            raise
        finally:
            self._in_use.release()

    async def _join(self) -> None:
        """Make the group, unless there is one and its engines are still the same."""
        from ts_wire.client.weight_group.channel import Channel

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
            self._break_up()
            raise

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
            await self._waiting().sleep(_POLL_SECONDS)

    def _break_up(self) -> None:
        """Tell the engines to leave, and leave without waiting for them."""
        channel, self._channel = self._channel, None
        if channel is not None:
            # A call that names a dead engine of the gateway link would be sent to nobody.
            self._leaving = [self._start(self._destroy, list(self._client.registrations) or None)]
            channel.close()

    async def _leave(self, limit: float) -> list[str]:
        """End the group, and return what went wrong with that."""
        self._break_up()
        calls, self._leaving = self._leaving, []
        answers, problem = await self._answers(calls, limit)
        refusals = [each.message for each in answers if each.verdict == "no"]
        return refusals if problem is None else [*refusals, str(problem)]

    async def _close(self, *, is_failing: bool) -> None:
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
        carrier, waiting, deadline = self._client._carrier, self._waiting(), monotonic() + limit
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


@final
class WeightGroup(_BaseGroup):
    """Sends a model's weights to every engine of a `Client`, over `torch.distributed`.

    `with` makes the group and destroys it. In a trainer of several ranks, only one needs it.

    Args:
        address: Where the engines can reach this host. It listens there only, on `port` or on a
            free one.
        ranks: How many processes (GPUs) each worker has: one number, or a dict by the workers'
            names. Only the gateway link can tell this by itself.
        backend: "nccl" or "gloo". The default is "nccl" if there is a GPU.
        bucket_bytes: The most that one load holds. A larger tensor goes alone.
        timeout: For making the group, and for destroying it.

    Raises:
        SwapError: The group could not be made. Its `step` is "group".
    """

    _waiting, _client_type = Blocking, Client

    def swap(
        self,
        weights: NamedTensors,
        version: str,
        *,
        pause: PauseMode = "wait",
        timeout: float | None = None,
    ) -> CallResult[Any]:
        """Do what `Client.swap_weights` does, with these tensors, taken one bucket at a time.

        Args:
            weights: A `state_dict`, or any iterable of names and tensors.
            version: The label of the new weights.

        Raises:
            SwapError: A step failed. Swapping again makes a new group, and repairs the fleet.
        """
        return run_blocking(self._swap(weights, version, pause, timeout))

    def close(self) -> None:
        """Destroy the group, or raise `CallError` if an engine is not known to have left it."""
        run_blocking(self._close(is_failing=False))

    def __enter__(self) -> "WeightGroup":
        run_blocking(self._join())
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        run_blocking(self._close(is_failing=kind is not None))


@final
class AsyncWeightGroup(_BaseGroup):
    """As `WeightGroup`, for an `AsyncClient`. Other tasks go on while tensors are broadcast."""

    _waiting, _client_type = Suspending, AsyncClient

    async def swap(
        self,
        weights: NamedTensors,
        version: str,
        *,
        pause: PauseMode = "wait",
        timeout: float | None = None,
    ) -> CallResult[Any]:
        """As `WeightGroup.swap`. A generator of weights runs on the event loop's thread."""
        return await self._swap(weights, version, pause, timeout)

    async def close(self) -> None:
        """Destroy the group, or raise `CallError` if an engine is not known to have left it."""
        await self._close(is_failing=False)

    async def __aenter__(self) -> "AsyncWeightGroup":
        await self._join()
        return self

    async def __aexit__(self, kind: object, *error: object) -> None:
        await self._close(is_failing=kind is not None)
