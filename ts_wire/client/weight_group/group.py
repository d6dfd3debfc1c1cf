"""`WeightGroup` and its twin for asyncio. Importing them does not load torch."""

import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, final

from ts_wire.client.clients import AsyncClient, Client
from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Blocking, Suspending, run_blocking
from ts_wire.client.session.results import CallResult
from ts_wire.client.swap_loads import PauseMode
from ts_wire.client.weight_group.workers import Ranks
from ts_wire.messages import control
from ts_wire.protocol.arguments import integer
from ts_wire.protocol.errors import MisuseError
from ts_wire.text import quoted

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors: TypeAlias = "Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"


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
        from ts_wire.client.weight_group.membership import Membership

        if not isinstance(client, self._client_type):
            wanted, got = self._client_type.__name__, type(client).__name__
            raise MisuseError(f"{type(self).__name__} goes with {wanted}, not with {got}")
        self._client, self._name, self._in_use = client, name, threading.Lock()
        self._bucket_bytes = integer("bucket_bytes", bucket_bytes, 1, 1 << 62)
        self._membership = Membership(
            client, self._waiting(), address, port, ranks, backend, name, timeout
        )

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

        async def send(_: object, load: ExecutionHandle[Any]) -> None:
            await self._membership.broadcast(buckets.tensors, load._call)

        if not self._in_use.acquire(blocking=False):
            raise MisuseError("another swap is under way")
        try:
            await self._membership.join()
            return await self._client._swap(buckets, send, pause, timeout, self._waiting())
        except MisuseError:
            # It was refused before the pause, so the group is whole.
            raise
        except BaseException:
            self._membership.break_up()
            raise
        finally:
            self._in_use.release()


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
        run_blocking(self._membership.close(is_failing=False))

    def __enter__(self) -> "WeightGroup":
        run_blocking(self._membership.join())
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        run_blocking(self._membership.close(is_failing=kind is not None))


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
        await self._membership.close(is_failing=False)

    async def __aenter__(self) -> "AsyncWeightGroup":
        await self._membership.join()
        return self

    async def __aexit__(self, kind: object, *error: object) -> None:
        await self._membership.close(is_failing=kind is not None)
