"""Finds out whether the replies that were owed when a connection broke can still come.

The engine may have died with the old request. Or it may have been cut off only, and answer once it
has reconnected. Nothing on the wire tells these apart, so when a new call needs such a lane the
client first asks a series of harmless queries, one after another.

A scheduler works in rounds. In each it answers the queries that have arrived, and then carries out
one of the slow calls that it has queued. So the first answer shows that every rank has read the old
calls, and each further answer that one more of them is over. Only a pause or a release can take
longer than its round, and while one drains the engine says that it is paused.

That says nothing about an engine that was replaced. Its last replies can come for as long as its
output connection is open. The answers to the first query show which connections are in use, so the
series goes on only when no other is open.

The queries have lanes too, and all three of those may be in doubt. Then the series *borrows* the
one that is owed the fewest replies, say k. The first k that come may be old ones, so it asks k + 1
times. By then every rank has answered a new query, and so has answered or lost the old queries of
the other two kinds. That opens their lanes, and a usual series can follow.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, get_args

from ts_wire.client.session.lanes import Lane
from ts_wire.client.session.pending import TaggedCall
from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.rules.states import Stopper

_Query: TypeAlias = type[ControlRequest[Any]]

_QUERIES: tuple[_Query, ...] = (
    control.IsSchedulerPausedReqInput,
    control.IsSleepingReqInput,
    control.GetInternalStateReq,
)
_SENT_ONCE_DRAINED = tuple(each.reply_type() for each in get_args(Stopper))


class Fence:
    """One series of queries at a time. `ask` sends one at once, or returns None if it cannot.

    Attributes:
        query: The one that is in flight, or has just ended.
    """

    def __init__(
        self,
        lanes: Mapping[str, Lane],
        ask: Callable[[ControlRequest[Any], list[int]], TaggedCall | None],
    ) -> None:
        self.query: TaggedCall | None = None
        self._lanes, self._ask = lanes, ask
        # The lanes that the series is to open, each with its `doubt` when the series began.
        self._doubts: dict[Lane, object] = {}
        self._engines: list[int] = []
        self._queries_left = 0
        self._borrowed: _Query | None = None
        self._borrowed_debt = 0

    def take_answers(self) -> list[TaggedCall]:
        """Open the lanes that are now known to be safe. Return the calls that cannot be helped."""
        query = self.query
        if query is None or not query.is_done:
            return []
        self.query = None
        self._return_lane()
        if query.error is not None:
            self._queries_left = 0
        if query.error is not None or self._queries_left:
            return []
        hopeless: list[TaggedCall] = []
        paused = {getattr(answer, "is_paused", None) for answer in query.replies}
        for lane in [lane for lane, doubt in self._doubts.items() if lane.doubt is doubt]:
            if not issubclass(lane.reply_type, _SENT_ONCE_DRAINED) or paused == {False}:
                lane.owed = 0
            elif True in paused and lane.owed:
                hopeless += lane.queue
        return hopeless

    def ask_if_needed(self, has_surplus_output: Callable[[], bool]) -> None:
        if self.query is not None:
            return
        if not any(lane.needs_fence for lane in self._lanes.values()):
            self._queries_left = 0
            return
        if not self._queries_left:
            self._begin()
        elif has_surplus_output():
            return
        if self._borrowed is not None:
            self._ask_on_borrowed_lane(self._borrowed)
        elif (query := next(filter(self._is_open, _QUERIES), None)) is not None:
            self.query = self._ask(query(), self._engines)
        self._queries_left = 0 if self.query is None else self._queries_left - 1

    def _begin(self) -> None:
        doubted = [lane for lane in self._lanes.values() if lane.is_in_doubt]
        self._engines = sorted({engine for lane in doubted for engine in lane.asked})
        self._queries_left = 1 + sum(1 for lane in self._lanes.values() if lane.owed)
        self._borrowed = None
        if all(self._lanes.get(query.reply_type().tag()) in doubted for query in _QUERIES):
            self._borrowed, *others = sorted(_QUERIES, key=lambda query: self._lane(query).owed)
            self._queries_left = 1 + self._lane(self._borrowed).owed
            doubted = [self._lane(query) for query in others]
        self._doubts = {lane: lane.doubt for lane in doubted}

    def _ask_on_borrowed_lane(self, query: _Query) -> None:
        lane = self._lane(query)
        if lane.call is None:
            self._borrowed_debt, lane.owed = lane.owed, 0
            self.query = self._ask(query(), self._engines)
            if self.query is None:
                self._return_lane()

    def _return_lane(self) -> None:
        if self._borrowed is not None:
            lane = self._lane(self._borrowed)
            lane.owed += self._borrowed_debt
            lane.owed_by_each = lane.owed
            lane.cast_doubt()

    def _lane(self, query: _Query) -> Lane:
        return self._lanes[query.reply_type().tag()]

    def _is_open(self, query: _Query) -> bool:
        lane = self._lanes.get(query.reply_type().tag())
        return lane is None or not (lane.owed or lane.queue)
