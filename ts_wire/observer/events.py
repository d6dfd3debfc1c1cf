"""What an observer is given: its policy, each message, and how the capture ends."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ts_wire.observer.breaches import Breach
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import RecordTaker

PATIENCE = 10.0


class Policy(NamedTuple):
    """All that differs between the inspector, `record` and `check`.

    Attributes:
        engines: How many engines answer a broadcast, if the user has said so.
        observe: Gets each record. Without it, no timings are kept.
        take_breach: Gets the breaches of the rulebook, which then do not become findings.
        patience: For how many seconds an engine may owe something in silence.
        take_finding: Gets each finding that is final, as soon as it is.
    """

    engines: int | None = None
    observe: RecordTaker | None = None
    detokenize: Callable[[Sequence[int]], str] | None = None
    take_breach: Callable[[Breach], None] | None = None
    patience: float = PATIENCE
    take_finding: Callable[[Finding], None] | None = None


class Transit(Protocol):
    """A message's frames and its connection, as in `CapturedMessage`."""

    frames: Sequence[bytes]
    address: str | None
    peer: str | None

    @property
    def socket(self) -> str | None: ...


class Event(Protocol):
    """A message, as in `capture.Entry`. The observer fills in what it answers."""

    index: int
    tag: str
    value: Any
    engine: int | None
    elapsed: float | None
    reply_to: int | None
    latency: float | None
    timings: Sequence[tuple[str, float]]

    @property
    def message(self) -> Transit: ...


class Change(Protocol):
    """What happened to a connection, as in `ConnectionChange`."""

    @property
    def kind(self) -> str: ...
    @property
    def socket(self) -> str | None: ...
    @property
    def peer(self) -> str | None: ...
    @property
    def engine(self) -> int | None: ...


def is_addressed(event: Event) -> bool:
    """Return whether an input is for one engine. On the gateway link it has a type byte."""
    frames = event.message.frames
    return len(frames) > 1 and len(frames[0]) == 1


class CaptureEnd(NamedTuple):
    """How a capture ends.

    Attributes:
        time: Seconds since its first message.
        is_stopped: `time` is when it was stopped, which may be long after its last message.
        is_partial: It joined late, or lacks messages.
        has_hidden_gaps: It lacks messages, and does not say where.
        connections: How many engines were connected at once, if it counted them.
        is_final: False while the traffic is still being watched.
    """

    time: float | None
    is_stopped: bool = False
    is_partial: bool = False
    has_hidden_gaps: bool = False
    connections: int = 0
    is_final: bool = True

    def since(self, elapsed: float | None) -> float | None:
        return None if self.time is None or elapsed is None else self.time - elapsed
