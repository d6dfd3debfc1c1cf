"""The trainer's end of a weight group: rank 0 of a torch process group.

A collective blocks until every member takes part, and cannot be interrupted. So each runs in a
thread of its own, and the caller stays free to watch the engines. `close` breaks the connections,
which makes a collective that is stuck fail, here and in the engines.

The group is built from torch's backend classes, and not by `init_process_group` or `new_group`.
So it is no part of the trainer's own world, and the trainer's other ranks need not know of it.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ts_wire.protocol.errors import AddressError, MisuseError
from ts_wire.text import quoted

# The caller keeps the time, and closes the channel when it is up.
_NO_TIMEOUT = timedelta(days=7)
_THREAD_END_SECONDS = 5.0


def checked_backend(backend: str | None) -> str:
    if backend is None:
        return "nccl" if torch.cuda.is_available() else "gloo"
    if backend not in ("nccl", "gloo"):
        raise MisuseError(f"backend is 'nccl' or 'gloo', not {quoted(backend)}")
    if backend == "nccl" and not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise MisuseError("backend='nccl' needs a GPU, and a torch that was built with NCCL")
    return backend


class Channel:
    """Listens at `address` for the members. With port 0 it takes a free one."""

    def __init__(self, address: str, port: int, backend: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            # Left to itself, torch would listen on every interface.
            listener = socket.create_server((address, port), family=family)
        except (OSError, TypeError) as error:
            raise AddressError(f"cannot listen at {quoted(address)}: {error}") from None
        self.port: int = listener.getsockname()[1]
        self._address, self._is_nccl = address, backend == "nccl"
        self._rendezvous: Any = dist.TCPStore(
            address, self.port, is_master=True, master_listen_fd=listener.detach()
        )
        self._group: Any = None
        self._thread: threading.Thread | None = None

    def join(self, name: str, size: int) -> Future[None]:
        # The thread gets a connection of its own, so that `close` can end the server under it.
        store: Any = dist.TCPStore(self._address, self.port, timeout=_NO_TIMEOUT)
        # The keys under which the engine's group, which torch builds, looks for its members.
        for prefix in name, f"{name}/", "cuda/" if self._is_nccl else "cpu/":
            store = dist.PrefixStore(prefix, store)
        backend: Any = getattr(dist, "ProcessGroupNCCL" if self._is_nccl else "ProcessGroupGloo")

        def meet() -> None:
            self._group = backend(store, 0, size, _NO_TIMEOUT)

        return self._start(meet)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> Future[None]:
        # A thread starts on the first GPU and its default stream, not on the caller's.
        stream = torch.cuda.current_stream() if self._is_nccl else None
        return self._start(partial(_broadcast, self._group, tensors, stream))

    def close(self) -> None:
        group, self._group, self._rendezvous = self._group, None, None
        if group is not None and self._is_nccl:
            group.abort()
        elif group is not None:
            # Gloo's `abort` does nothing, but it closes all its connections when a wait times out.
            for rank in range(1, group.size()):
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], rank, 0).wait(timedelta(milliseconds=1))
        if self._thread is not None:
            self._thread.join(_THREAD_END_SECONDS)

    def _start(self, work: Callable[[], None]) -> Future[None]:
        ended: Future[None] = Future()
        # The list is emptied, so that the tensors are let go before anyone hears of the end.
        todo = [work]

        def run() -> None:
            try:
                todo.pop()()
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        self._thread = threading.Thread(target=run, name="ts-wire-weights", daemon=True)
        self._thread.start()
        return ended


def _broadcast(group: Any, tensors: Sequence[torch.Tensor], stream: Any) -> None:
    with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
        for tensor in tensors:
            plain = tensor.detach().to("cpu" if stream is None else stream.device).contiguous()
            group.broadcast(plain, 0).wait()
