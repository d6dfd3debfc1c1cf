"""Refuses a map whose keys were chosen to collide, which would take quadratic time to build.

Python hashes strings with a secret, but numbers and tuples in a way that a sender can predict. So
once a large map has such a key, each further key is first placed in a model of the dict's hash
table, which counts the slots that the dict is about to try. Honest keys need a few each. The
model follows CPython's order of trying slots and its growth, which are the same from 3.10 to 3.14.
It only counts, so on another Python it could miss an attack but never change a value.
"""

from collections.abc import Hashable
from typing import Any

from ts_wire.codec.faults import Fault
from ts_wire.errors import LimitError

# This many keys can do no harm. A map with no more than that needs no watch.
UNWATCHED_KEYS = 32
_MOST_TRIES_PER_KEY = 32
# A slot takes 17 to 24 bytes of a dict's size: its index, and two thirds of an entry.
_FEWEST_BYTES_PER_SLOT = 17
_HASH_BITS = (1 << 64) - 1


class CollisionWatch:
    """The model of one dict's hash table."""

    def __init__(self) -> None:
        self._taken = bytearray()
        self._unwatched = UNWATCHED_KEYS
        self._tries_left = _MOST_TRIES_PER_KEY * UNWATCHED_KEYS

    def admit(self, entries: dict[Any, Any], key: Hashable) -> None:
        """Call before each key is stored, from the first that is no string.

        Raises:
            Fault: The keys so far collide far more often than chance allows.
        """
        if self._unwatched:
            self._unwatched -= 1
            return
        if not self._taken:
            slots = entries.__sizeof__() // _FEWEST_BYTES_PER_SLOT
            self._rebuild(entries, max(8, 1 << slots.bit_length() >> 1))
        slot = self._free_slot(key)
        if key in entries:
            return
        while len(entries) >= len(self._taken) * 2 // 3:
            self._rebuild(entries, 2 * len(self._taken))
            slot = self._free_slot(key)
        self._taken[slot] = True

    def _rebuild(self, entries: dict[Any, Any], slots: int) -> None:
        self._taken = bytearray(slots)
        for key in entries:
            self._taken[self._free_slot(key)] = True

    def _free_slot(self, key: Hashable) -> int:
        taken, unused_bits = self._taken, hash(key) & _HASH_BITS
        mask = len(taken) - 1
        slot = unused_bits & mask
        tries_left = self._tries_left + _MOST_TRIES_PER_KEY
        while taken[slot]:
            unused_bits >>= 5
            slot = (5 * slot + unused_bits + 1) & mask
            tries_left -= 1
            if tries_left < 0:
                reason = "the hashes of this map's keys collide, so reading it would take too long"
                raise Fault(reason, LimitError)
        self._tries_left = tries_left
        return slot
