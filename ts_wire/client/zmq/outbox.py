"""The requests that an engine has not read yet.

ZMQ bounds its queues by the number of messages, whatever their size. So it gets only a few, and the
rest wait here, where their bytes are counted.
"""

from collections import deque
from dataclasses import dataclass, field

from ts_wire.client.native import socket_calls
from ts_wire.client.session.agenda import fits
from ts_wire.protocol.multipart import Frames, size_of
from ts_wire.sockets.context import Socket

MESSAGES_IN_ZMQ = 16


@dataclass(slots=True)
class _Queue:
    messages: deque[Frames] = field(default_factory=deque)
    size: int = 0


class Outbox:
    """Has one of `queues` for each engine that is behind."""

    def __init__(self, socket: Socket, most_messages: int) -> None:
        self._socket, self._most_messages = socket, most_messages
        self._send = socket_calls().send
        self.queues: dict[int, _Queue] = {}

    def has_room(self, engine: int, frames: Frames) -> bool:
        queue = self.queues.get(engine)
        if queue is None:
            return True
        return len(queue.messages) < self._most_messages and fits(queue.size, size_of(frames))

    def put(self, engine: int, frames: Frames) -> None:
        queue = self.queues.get(engine)
        if queue is None:
            if self._send(self._socket, frames):
                return
            queue = self.queues[engine] = _Queue()
        queue.messages.append(frames)
        queue.size += size_of(frames)

    def flush(self) -> None:
        for engine, queue in list(self.queues.items()):
            while queue.messages and self._send(self._socket, queue.messages[0]):
                queue.size -= size_of(queue.messages.popleft())
            if not queue.messages:
                del self.queues[engine]

    def discard(self, engine: int) -> None:
        """Forget what was meant for an engine that left, so that its successor gets none of it."""
        self.queues.pop(engine, None)
