"""A session's pending items: when each is due, and how much memory the unsent ones take."""

import math

from ts_wire.client.session.pending import Pending
from ts_wire.protocol.multipart import size_of

SUSPECT_SECONDS = 10.0
MOST_UNSENT_BYTES = 256 << 20
# Messages below this are bounded by their number, so that prompts never crowd out a pause.
SMALL_BYTES = 4096


class Agenda:
    """The items, in the order in which they were submitted.

    Attributes:
        held: Those that wait for engines.
        due_at: No item is due before this. A stream's deadline moves on without changing it.
    """

    def __init__(self) -> None:
        self.items: dict[Pending, None] = {}
        self.held: dict[Pending, None] = {}
        self.due_at = math.inf
        self.unsent_bytes = 0
        self._unsent: dict[Pending, int] = {}
        # Each with its deadline at the time. A row moves that, and so shows that it was heard of.
        self._suspects: dict[Pending, float] = {}

    def add(self, item: Pending, now: float) -> None:
        self.items[item] = None
        item.deadline = now + item.timeout
        if item.deadline < self.due_at:
            self.due_at = item.deadline

    def remove(self, item: Pending) -> None:
        del self.items[item]
        self.held.pop(item, None)
        self._suspects.pop(item, None)
        if item.frames:
            self.drop_frames(item)

    def keep_frames(self, item: Pending) -> None:
        self._unsent[item] = size = size_of(item.frames)
        self.unsent_bytes += size

    def drop_frames(self, item: Pending) -> None:
        item.frames = []
        if self._unsent:
            self.unsent_bytes -= self._unsent.pop(item, 0)

    def routed(self) -> list[Pending]:
        """Return the items that were sent, or are queued in a lane."""
        return [item for item in self.items if item not in self.held]

    def give_up_by(self, item: Pending, time: float) -> None:
        item.give_up_at = min(item.give_up_at, time)
        self.due_at = min(self.due_at, time)

    def suspect(self, item: Pending, now: float) -> None:
        self._suspects[item] = item.deadline
        item.give_up_at = math.inf
        self.give_up_by(item, now + SUSPECT_SECONDS)

    def acquit(self, item: Pending) -> None:
        self._suspects.pop(item, None)

    def given_up(self, now: float) -> list[Pending]:
        """Return the held items whose patience is at an end, and the suspects still unheard of."""
        due = [item for item in self.items if now >= item.give_up_at]
        for item in due:
            item.give_up_at = math.inf
        return [
            item
            for item in due
            if item in self.held or self._suspects.pop(item, None) == item.deadline
        ]

    def timed_out(self, now: float) -> list[Pending]:
        return [item for item in self.items if now >= item.deadline]

    def find_next_due(self) -> None:
        times = (min(item.deadline, item.give_up_at) for item in self.items)
        self.due_at = min(times, default=math.inf)


def fits(waiting_bytes: int, size: int) -> bool:
    """Return whether a queue takes another message. An empty one takes any."""
    return not waiting_bytes or size < SMALL_BYTES or waiting_bytes + size <= MOST_UNSENT_BYTES
