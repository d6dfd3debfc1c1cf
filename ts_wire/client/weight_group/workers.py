"""How many ranks of a weight group each worker takes.

A worker gets one `rank_offset`, to which each of its processes adds its own rank. Over HTTP a
worker is a URL, and on the internal link it is all there is. On the gateway link it is the engines
of one data-parallel deployment, which have consecutive indexes and register their sizes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ts_wire.client.swap_report import Engine, named
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.arguments import integer
from ts_wire.protocol.errors import MisuseError

Ranks: TypeAlias = int | Mapping[str, int] | None


class Share(NamedTuple):
    """One worker's engines, and the number of its processes."""

    engines: Sequence[Engine]
    ranks: int


def shares_of(
    engines: Sequence[Engine], given: Ranks, registrations: Mapping[int, EngineCoreReadyResponse]
) -> list[Share]:
    workers: dict[Engine, list[Engine]] = {}
    for each in engines:
        known = registrations.get(each) if isinstance(each, int) else None
        first = each - known.data_parallel_rank if known and isinstance(each, int) else each
        workers.setdefault(first, []).append(each)
    shares = []
    for members in workers.values():
        first = members[0]
        known = registrations.get(first) if isinstance(first, int) else None
        if known is not None and known.data_parallel_size != len(members):
            raise MisuseError(
                f"the worker of {named(members)} has {known.data_parallel_size} data-parallel "
                "ranks, and every one must be among the client's engines to join the group"
            )
        ranks = given.get(str(first)) if isinstance(given, Mapping) else given
        if ranks is None and known is not None:
            ranks = known.world_size
        if ranks is None:
            raise MisuseError(
                f"this link does not tell how many processes (GPUs) serve {named(members)}: give "
                "ranks=, as one number for each worker or as a dict by worker"
            )
        shares.append(Share(members, integer("ranks", ranks, len(members), 1 << 20)))
    return shares
