"""What a capture holds and what it misses."""

from dataclasses import dataclass, field

from ts_wire.capture.message import ConnectionChange
from ts_wire.observer.findings import Findings


@dataclass(slots=True)
class Coverage:
    """What a reader learns beside the messages.

    Attributes:
        joined_late: A connection was running before the capture began.
        has_gaps: Messages may be missing from the middle.
        engines: The most connections that an output socket had at once.
        last_changes: What happened to connections after the last message.
        end_time: When the capture was stopped, in Unix seconds, if it says so.
    """

    findings: Findings = field(default_factory=Findings)
    joined_late: bool = False
    has_gaps: bool = False
    engines: int = 0
    last_changes: list[ConnectionChange] = field(default_factory=list)
    end_time: float | None = None
