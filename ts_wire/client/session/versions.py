"""Which weights make the tokens that arrive from now on.

No row names its weights. But an engine sends its rows and its replies in order on one connection,
so the rows after a load's reply are of the new weights. There are two exceptions, and a row that
may be one of them gets no label.

- An engine that is not paused answers a load while a step is still on its GPU. And of several
  engines, one may have answered while the call still waits for the others.
- A job that does not stream each token may have some unsent when the weights change.
"""

from collections.abc import Iterable
from functools import cache

from ts_wire.client.session.pending import Stream
from ts_wire.client.session.roster import Roster


def relabel(roster: Roster, streams: Iterable[Stream]) -> None:
    """Follow a call that was sent or has ended, and that may have changed the weights."""

    @cache
    def standing(engine: int) -> tuple[bool, bool, str | None]:
        return roster.is_loading(engine), roster.is_surely_paused(engine), roster.version_on(engine)

    for stream in streams:
        if not stream.sent_to:
            continue
        is_loading, is_paused, version = standing(stream.sent_to[0])
        if is_loading and not is_paused:
            stream.weight_version, stream.may_straddle = None, True
        elif not is_loading and version != stream.weight_version:
            stream.weight_version = version
            stream.may_straddle |= stream.holds_tokens_back and stream.received > 0
