"""The engines of the gateway link: who has registered, and who can take a request."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from ts_wire.client.session.pending import NamedCall, Pending, Readiness, Stream
from ts_wire.messages.control import InitWeightsUpdateGroupReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.errors import InvalidJobError, UnexpectedMessageError, UnsupportedError
from ts_wire.protocol.registrations import foreign_engine, request_types, takes_control
from ts_wire.rules.requests import RESERVED_POSITIONS, STOP_STRINGS_REFUSED, objection_to_length

SHARED_OFFSET = (
    "are separate workers, and the group would hang if they had one rank_offset: "
    "call each with its own, by engines="
)
_ENGINES_SHOWN = 8


class Fleet:
    """Up to `size` engines, by index.

    Attributes:
        present: The registrations of those that are connected. Other threads read this, so it is
            replaced and never changed.
        indexes: Their indexes, in order.
        arriving: Those that have registered while the session settles.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.present: dict[int, EngineCoreReadyResponse] = {}
        self.indexes: Sequence[int] = ()
        self.arriving: dict[int, EngineCoreReadyResponse] = {}
        self._dead: set[int] = set()
        self._foreign: dict[int, str] = {}
        # How often each index has said HELLO since it was last present.
        self._greetings: Counter[int] = Counter()
        self._registered_twice: set[int] = set()
        # While all engines are present: the longest prompt that they all take in a plain job, and
        # whether they all take every call. These spare the usual request a look at each engine.
        self._longest_prompt: float = -1
        self._all_take_control = False

    def on_hello(self, index: int) -> None:
        self._check_room_for(index)
        self._greetings[index] += 1

    def vet(self, index: int, registration: EngineCoreReadyResponse) -> None:
        """Raise if this engine is not to be served."""
        self._check_room_for(index)
        if self._greetings.pop(index, 0) > 1 or index in self.present:
            self._registered_twice.add(index)
        self._foreign.pop(index, None)
        if (name := foreign_engine(registration)) is not None:
            self._foreign[index] = (
                f"engine {index} is {name}, which shares only the handshake with TokenSpeed and "
                "would die of its first request"
            )
            raise UnsupportedError(self._foreign[index])

    def welcome(self) -> list[int]:
        """Make those that are arriving present, and return them."""
        arrived, self.arriving = self.arriving, {}
        self._set_present(dict(sorted((self.present | arrived).items())))
        self._dead -= arrived.keys()
        while len(self.present) + len(self._dead) > self.size:
            self._dead.remove(min(self._dead))
        return sorted(arrived)

    def remove(self, index: int) -> bool:
        """Return whether the engine was present."""
        self.arriving.pop(index, None)
        self._foreign.pop(index, None)
        if index not in self.present:
            return False
        self._dead.add(index)
        self._set_present({each: known for each, known in self.present.items() if each != index})
        return True

    def for_call(self, call: Pending) -> Sequence[int] | None:
        """Return the engines that the call goes to, or None if one of them is missing."""
        if self._all_take_control and call.wanted is None and call.lasting is None:
            return self.indexes
        self._check_wanted(call, UnsupportedError)
        candidates = [index for index in call.wanted or self.present if index in self.present]
        if type(call) is not Readiness:
            for index in candidates:
                if not takes_control(self.present[index], by_name=type(call) is NamedCall):
                    raise UnsupportedError(
                        f"{call.name}: engine {index} did not declare the request type 'control', "
                        "so it would drop this without a reply"
                    )
        if isinstance(call.lasting, InitWeightsUpdateGroupReqInput):
            _check_group(call.lasting, {index: self.present[index] for index in candidates})
        return candidates if len(candidates) == len(call.wanted or range(self.size)) else None

    def for_job(self, stream: Stream, newcomers: Collection[int]) -> Sequence[int]:
        """Return the engines that may run the job now."""
        if not newcomers and self._suits_all(stream):
            return self.indexes
        self.check(stream)
        present = self.present
        if len(present) + len(self._dead) < self.size:
            return []
        return [
            index
            for index in stream.wanted or present
            if index in present
            and index not in newcomers
            and (len(present) == 1 or objection_of(present[index], stream) is None)
        ]

    def check(self, stream: Stream) -> None:
        """Raise if no engine would take the job. Any thread may call this."""
        if self._suits_all(stream):
            return
        if stream.wanted or self._foreign:
            self._check_wanted(stream, InvalidJobError)
        present, first = self.present, None
        if len(present) + len(self._dead) < self.size:
            return
        for index in stream.wanted or present:
            if index in present:
                objection = objection_of(present[index], stream)
                if objection is None:
                    return
                first = first or f"engine {index}: {objection}"
        if first is not None:
            raise InvalidJobError(first)

    def known_indexes(self) -> int:
        return len(self.present.keys() | self._greetings.keys())

    def dead_needed_by(self, item: Pending) -> set[int]:
        if type(item) is Stream and self.present.keys() & (item.wanted or self.present):
            return set()
        return self._dead.intersection(item.wanted or self._dead) - self.arriving.keys()

    def attendance(self) -> list[str]:
        count = f"{len(self.present)} of {self.size} engines registered"
        if len(self.present) == self.size:
            return [count]
        notes = [f"{count}: {named(self.present)}" if self.present else count]
        repeated = {index for index, times in self._greetings.items() if times > 1}
        if shared := repeated | self._registered_twice:
            notes.append(f"{named(shared)} came more than once: two ranks may share that index")
        if self._greetings:
            notes.append(
                f"{named(self._greetings)} shook hands but has not registered: it may still be "
                "loading, or be unable to reach the input address"
            )
        return notes

    def _set_present(self, present: dict[int, EngineCoreReadyResponse]) -> None:
        everyone = list(present.values()) if len(present) == self.size else []
        self._longest_prompt = min(map(_longest_prompt_of, everyone), default=-1)
        verdicts = {takes_control(each, by_name=False) for each in everyone}
        self._all_take_control = verdicts == {True}
        self.present, self.indexes = present, tuple(present)

    def _suits_all(self, stream: Stream) -> bool:
        is_plain = not (stream.wanted or stream.has_stop_strings)
        return is_plain and stream.prompt_tokens <= self._longest_prompt

    def _check_room_for(self, index: int) -> None:
        others = (self.present.keys() | self.arriving.keys()) - {index}
        if len(others) >= self.size:
            raise UnexpectedMessageError(
                f"ignored engine {index}: the client expects {self.size} and has them all"
            )

    def _check_wanted(self, item: Pending, error: type[InvalidJobError | UnsupportedError]) -> None:
        present = self.present
        if len(present) < self.size:
            for reason in self._foreign.copy().values():
                raise UnsupportedError(f"{item.name}: {reason}")
        if len(present) + len(self._dead) == self.size:
            for index in item.wanted or ():
                if index not in present and index not in self._dead:
                    raise error(f"unknown engine {index}: the fleet is {named(present)}")


def named(engines: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(engines)[:_ENGINES_SHOWN]))
    return f"engine {shown}{', ...' if len(engines) > _ENGINES_SHOWN else ''}"


def _check_group(
    group: InitWeightsUpdateGroupReqInput, engines: dict[int, EngineCoreReadyResponse]
) -> None:
    """Refuse a weight group that could never meet.

    A worker's engines have consecutive indexes. They share a `rank_offset`, to which each process
    adds its rank within the worker. So two workers with one offset would claim the same ranks.
    """
    if len({index - each.data_parallel_rank for index, each in engines.items()}) > 1:
        raise InvalidJobError(f"{group.tag()}: {named(engines)} {SHARED_OFFSET}")
    for index, each in engines.items():
        if group.rank_offset + each.world_size > group.world_size:
            raise InvalidJobError(
                f"{group.tag()}: the worker of engine {index} takes {each.world_size} ranks from "
                f"rank_offset {group.rank_offset}, but world_size is {group.world_size}"
            )


def _longest_prompt_of(registration: EngineCoreReadyResponse) -> float:
    declared, length = request_types(registration), registration.max_model_len
    if declared is not None and "add" not in declared:
        return -1
    return length - RESERVED_POSITIONS if length > 0 else math.inf


def objection_of(registration: EngineCoreReadyResponse, stream: Stream) -> str | None:
    declared, capabilities = request_types(registration), registration.capabilities
    if declared is not None:
        if "add" not in declared:
            return "it did not declare the request type 'add'"
        if stream.has_stop_strings and (capabilities is None or capabilities.wire_revision >= 1):
            return STOP_STRINGS_REFUSED
    return objection_to_length(stream.prompt_tokens, registration.max_model_len)
