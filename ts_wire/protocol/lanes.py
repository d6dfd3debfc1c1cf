"""Matches replies that carry no id: one call of a type at a time, and every reply counted."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from ts_wire.messages.control_families import ControlOutput
from ts_wire.protocol.pending import TaggedCall


@dataclass(slots=True, eq=False)
class Lane:
    """The calls that share one reply type.

    A refusal can overtake a deferred answer, so skipping the next few replies would not be safe.
    Instead the lane stays shut until the call in flight has all its replies, even if its caller
    has left.

    Attributes:
        call: The call in flight, while its caller waits.
        owed: The most replies that can still come.
        debtors: The engines that they can come from.
    """

    reply_type: type[ControlOutput]
    queue: OrderedDict[TaggedCall, None] = field(default_factory=OrderedDict)
    call: TaggedCall | None = None
    owed: int = 0
    debtors: Collection[int] = ()

    def leave(self, call: TaggedCall) -> None:
        if self.call is call:
            self.call = None
        else:
            self.queue.pop(call, None)

    def write_off(self, dead: Collection[int]) -> None:
        """Each survivor owes one reply at most. Whether the dead had answered is unknowable."""
        self.debtors = [engine for engine in self.debtors if engine not in dead]
        self.owed = min(self.owed, len(self.debtors))
