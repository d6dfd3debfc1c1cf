"""Which stream a request id means, to the caller and to the engines.

An aborted id is not safe to send again for a long time. The old request's outputs may be on their
way. And if the abort came too late, the engine remembers it, and drops the next request of that id
without a word. So a job that reuses such an id travels under another one.
"""

import itertools
from collections import OrderedDict

from ts_wire.client.session.pending import Stream

# The released engine remembers an abort for 300 s.
_REMEMBERED_SECONDS = 600.0
_FEWEST_REMEMBERED = 20_000
_MOST_REMEMBERED = 500_000


class RequestIds:
    """The streams that are pending.

    Attributes:
        by_rid: All of them, by the caller's id.
        running: Those that were sent under the caller's id.
        renamed: Those that were sent under another id, by that one.
        aborted: When each id was aborted, oldest first.
    """

    def __init__(self) -> None:
        self.by_rid: dict[str, Stream] = {}
        self.running: dict[str, Stream] = {}
        self.renamed: dict[str, Stream] = {}
        self.aborted: OrderedDict[str, float] = OrderedDict()
        self._numbers = itertools.count(1)

    def find(self, wire_id: str) -> Stream | None:
        return self.running.get(wire_id) or self.renamed.get(wire_id)

    def name(self, stream: Stream) -> None:
        """Give a stream that is about to be sent its `wire_id`."""
        wire_id = stream.rid
        while wire_id in self.aborted or wire_id in self.renamed or wire_id in self.running:
            wire_id = f"{stream.rid}~{next(self._numbers)}"
        stream.wire_id = wire_id
        (self.running if wire_id == stream.rid else self.renamed)[wire_id] = stream

    def remove(self, stream: Stream) -> None:
        del self.by_rid[stream.rid]
        if stream.wire_id:
            del (self.running if stream.wire_id == stream.rid else self.renamed)[stream.wire_id]

    def note_abort(self, wire_id: str, now: float) -> None:
        aborted = self.aborted
        aborted[wire_id] = now
        aborted.move_to_end(wire_id)
        while len(aborted) > _MOST_REMEMBERED or (
            len(aborted) > _FEWEST_REMEMBERED
            and next(iter(aborted.values())) < now - _REMEMBERED_SECONDS
        ):
            aborted.popitem(last=False)
