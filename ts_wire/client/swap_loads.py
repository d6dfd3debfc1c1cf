"""Where a swap gets its loads: a collection is checked at once, an iterator load by load."""

import operator
from collections.abc import AsyncIterable, AsyncIterator, Collection, Iterable
from typing import Any, Literal, TypeAlias, final

from ts_wire.client.session.submissions import vetted
from ts_wire.messages.control import PauseSchedulerReqInput
from ts_wire.protocol import methods
from ts_wire.protocol.errors import MisuseError, UnsupportedError
from ts_wire.rules.states import WeightLoad

PauseMode: TypeAlias = Literal["wait", "abort", "keep"]
LinkName: TypeAlias = Literal["internal", "gateway", "http"]

_TAKES = "swap_weights takes an UpdateWeight... request, or a list or generator of them"
_END = object()


@final
class Loads:
    """Hands out copies of the loads. It never looks ahead, since making a load may be costly."""

    def __init__(self, given: object, pause: PauseMode, link: LinkName) -> None:
        PauseSchedulerReqInput(mode=pause).encode()
        if pause == "keep" and link == "http":
            raise MisuseError(
                "after a 'keep' pause a stock frontend's load waits for the frozen requests "
                "for ever: pause with 'wait' or 'abort'"
            )
        self.taken = 0
        self._pause, self._link = pause, link
        loads = given if isinstance(given, Iterable | AsyncIterable) else [given]
        if isinstance(loads, Collection):
            loads = [self._checked(load) for load in loads]
        self._source: Any = aiter(loads) if isinstance(loads, AsyncIterable) else iter(loads)

    @property
    def has_more(self) -> bool | None:
        """Whether another load follows. None if the iterator does not say."""
        left = operator.length_hint(self._source, -1)
        return None if left < 0 else left > 0

    async def take(self) -> WeightLoad | None:
        """Return the next load, or None after the last."""
        source = self._source
        load = (
            await anext(source, _END) if isinstance(source, AsyncIterator) else next(source, _END)
        )
        if load is _END and self.taken:
            return None
        self.taken += 1
        return self._checked(load)

    def _checked(self, load: object) -> WeightLoad:
        if not isinstance(load, WeightLoad):
            raise MisuseError(_TAKES)
        vetted(load)
        if self._link == "http" and not methods.method_of(load).is_served:
            raise UnsupportedError(f"{load.tag()} has no HTTP route: it needs a ZMQ link")
        if self._pause == "keep" and load.flush_cache:
            raise MisuseError("frozen requests pin the cache, so 'keep' needs flush_cache=False")
        return load.decode(load.encode())
