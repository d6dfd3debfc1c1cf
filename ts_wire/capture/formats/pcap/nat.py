"""Recognises a connection that a capture holds twice: before and after address translation.

`tcpdump -i any` on a router, or on a host with containers, sees each packet on its way in and on
its way out. Translation changes the addresses and leaves the sequence numbers, which are random.
So a flow that starts with another's sequence number, at the same moment, between other hosts, is
that flow. Its segments go under the first key, where they count as retransmissions.
"""

from typing import NamedTuple, TypeVar

from ts_wire.capture.formats.flows import MOST_FLOWS
from ts_wire.capture.formats.pcap.segments import ACK, SYN, Segment, reverse_of
from ts_wire.capture.formats.pcap.tcp import SEQ_MASK

_LONGEST_HOP_SECONDS = 1.0
_K = TypeVar("_K")
_V = TypeVar("_V")


class _Opening(NamedTuple):
    key: bytes
    ack: int
    time: float | None


class Translations:
    def __init__(self) -> None:
        self._first_keys: dict[bytes, bytes] = {}
        self._openings: dict[int, _Opening] = {}
        # A capture may begin between a packet's two copies. Then the next packet gives them away.
        self._sequels: dict[int, bytes] = {}

    def first_key(self, segment: Segment, time: float | None, is_known: bool) -> bytes:
        """Return the key under which the segment's flow was first seen."""
        key, seq, ack, flags, payload, cut = segment
        if flags & (SYN | ACK) == SYN:
            # The ports may be in use again, for another connection.
            self._first_keys.pop(key, None)
            self._first_keys.pop(reverse_of(key), None)
        elif key in self._first_keys:
            return self._first_keys[key]
        elif is_known or not (payload or cut or flags & SYN):
            return key
        first, opening = self._sequels.get(seq), self._openings.get(seq)
        if opening is not None and opening.ack == ack and _are_close(opening.time, time):
            first = opening.key
        if first is not None and _may_be_translated(first, key, seq):
            _remember(self._first_keys, key, first)
            _remember(self._first_keys, reverse_of(key), reverse_of(first))
            return first
        _remember(self._openings, seq, _Opening(key, ack, time))
        if not flags & SYN:
            _remember(self._sequels, (seq + len(payload) + cut) & SEQ_MASK, key)
        return key


def _are_close(first: float | None, second: float | None) -> bool:
    return first is None or second is None or abs(second - first) < _LONGEST_HOP_SECONDS


def _may_be_translated(first: bytes, second: bytes, seq: int) -> bool:
    """The hosts differ, and a port is the same. A key is both addresses, then both ports."""
    # Tools that generate captures start every flow at one small number, which proves little.
    is_random = seq > 0xFFFF
    shares_port = first[-4:-2] == second[-4:-2] or (is_random and first[-2:] == second[-2:])
    return shares_port and first[:-4] != second[:-4]


def _remember(table: dict[_K, _V], key: _K, value: _V) -> None:
    if len(table) >= 2 * MOST_FLOWS:
        for old in list(table)[:MOST_FLOWS]:
            del table[old]
    table[key] = value
