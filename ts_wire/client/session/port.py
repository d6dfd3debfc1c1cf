"""What a session needs of the sockets."""

from typing import Protocol

from ts_wire.errors import WireError
from ts_wire.protocol.multipart import Frames


class Port(Protocol):
    """A session's way out."""

    @property
    def where(self) -> str:
        """The addresses, for error messages."""

    def has_room(self, engine: int, frames: Frames) -> bool:
        """Return whether the engine's queue takes this message."""

    def send(self, engine: int, frames: Frames) -> None:
        """Queue a message without blocking."""

    def obstacles(self) -> list[str]:
        """Say what may be keeping engines from connecting."""

    def report(self, problem: WireError) -> None:
        """Note something that concerns no caller."""
