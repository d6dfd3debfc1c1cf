"""Matches replies that carry no id: one call of an operation at a time, and every reply counted.

A *lane* is the queue of the calls that share one reply type. It is shut while replies are owed,
even if their caller has left. Sending the next call and skipping that many replies would not do,
because an engine may refuse the new call before it answers the old one.

After a lost connection, a lane that is owed replies is *in doubt*: they may be lost, or the engine
may still be at work and send them. `fence` finds out which, when a new call needs the lane.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from ts_wire.client.session.pending import TaggedCall
from ts_wire.messages.control_families import ControlOutput
from ts_wire.text import counted


@dataclass(slots=True, eq=False)
class Lane:
    """The calls that share one reply type.

    Attributes:
        queue: The calls that wait for their turn.
        call: The call in flight, while its caller waits.
        owed: The most replies that can still come.
        owed_by_each: The most that can come from one engine. That is 1, unless the fence has sent
            its own queries on this lane while it was shut.
        asked: The engines that they can come from.
        departed: Those of them that have left, until their replies are given up.
        doubt: Set when a connection is lost while replies are owed. Each loss sets a new object,
            so that the fence can tell if another has happened since it began.
    """

    reply_type: type[ControlOutput]
    queue: OrderedDict[TaggedCall, None] = field(default_factory=OrderedDict)
    call: TaggedCall | None = None
    owed: int = 0
    owed_by_each: int = 1
    asked: Collection[int] = ()
    departed: set[int] = field(default_factory=set)
    doubt: object | None = None

    @property
    def needs_fence(self) -> bool:
        return bool(self.queue) and self.is_in_doubt

    @property
    def is_in_doubt(self) -> bool:
        return self.doubt is not None and self.owed > 0 and self.call is None

    def enter(self, call: TaggedCall, asked: Collection[int]) -> None:
        self.call, self.reply_type, self.doubt = call, call.reply_type, None
        self.owed, self.owed_by_each, self.asked = len(asked), 1, asked
        self.departed.clear()

    def leave(self, call: TaggedCall) -> None:
        if self.call is call:
            self.call = None
        else:
            self.queue.pop(call, None)

    def cast_doubt(self) -> None:
        if self.owed:
            self.doubt = object()

    def write_off(self) -> None:
        """Give up the replies of the engines that have left.

        Nobody knows if the replies that did come were theirs, so the rest is in doubt.
        """
        survivors = [engine for engine in self.asked if engine not in self.departed]
        self.departed.clear()
        if len(survivors) < len(self.asked):
            self.asked, self.owed = survivors, min(self.owed, self.owed_by_each * len(survivors))
            self.cast_doubt()

    def why_shut(self) -> str:
        if self.call is not None or not self.owed:
            return "it was queued behind another call of its type"
        owed = f"an earlier call is still owed {counted(self.owed, 'reply', 'replies')}"
        if self.is_in_doubt or self.departed:
            owed += ", and since a connection was lost it is not known whether it was dropped"
        return f"{owed}; if none will come, call reset()"
