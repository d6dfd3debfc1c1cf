"""Refuses a map or set whose keys were chosen to collide: building it would take quadratic time.

Python hashes strings with a secret, but numbers and tuples in a way that a sender can predict. So
once a large map has such a key, each further key is first placed in a model of the dict's hash
table, which counts the slots that the dict is about to try. Honest keys need a few each. The
model follows CPython's order of trying slots and its growth, which are the same from 3.10 to 3.14.
It only counts, so on another Python it could miss an attack but never change a value.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from ts_wire.codec.faults import Fault
from ts_wire.errors import LimitError

# This many keys can do no harm. A map with no more than that needs no watch.
UNWATCHED_KEYS = 32
# The same for a set. It tries slots that lie side by side, which is far quicker.
UNWATCHED_ITEMS = 256
_MOST_TRIES_PER_KEY = 32
_SET_NEIGHBOURS = 9
_LARGE_SET = 50_000
# A slot takes 17 to 24 bytes of a dict's size: its index, and two thirds of an entry.
_FEWEST_BYTES_PER_SLOT = 17
_HASH_BITS = (1 << 64) - 1


class CollisionWatch:
    """The model of one hash table. A set also tries the `neighbours` that follow each slot."""

    def __init__(self, neighbours: int = 0) -> None:
        self._neighbours = neighbours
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

    def fill(self, kept: set[Any], items: Iterable[Hashable]) -> None:
        """Add items to an empty set, each only once the model has found it a slot."""
        self._taken = bytearray(8)
        for item in items:
            slot = self._free_slot(item)
            if item in kept:
                continue
            self._taken[slot], count = True, len(kept) + 1
            if count * 5 >= (len(self._taken) - 1) * 3:
                room = count * (2 if count > _LARGE_SET else 4)
                self._rebuild([*kept, item], 1 << room.bit_length())
            kept.add(item)

    def _rebuild(self, entries: Collection[Any], slots: int) -> None:
        self._taken = bytearray(slots)
        for key in entries:
            self._taken[self._free_slot(key)] = True

    def _free_slot(self, key: Hashable) -> int:
        taken, unused_bits = self._taken, hash(key) & _HASH_BITS
        mask = len(taken) - 1
        slot = unused_bits & mask
        tries_left = self._tries_left + _MOST_TRIES_PER_KEY
        while taken[slot]:
            last = slot + self._neighbours
            if slot < last <= mask and (free := taken.find(0, slot, last + 1)) >= 0:
                slot = free
                break
            unused_bits >>= 5
            slot = (5 * slot + unused_bits + 1) & mask
            tries_left -= 1
            if tries_left < 0:
                keys = "set's items" if self._neighbours else "map's keys"
                reason = f"the hashes of this {keys} collide, so reading it would take too long"
                raise Fault(reason, LimitError)
        self._tries_left = tries_left
        return slot


def check_hashable(key: object) -> None:
    try:
        hash(key)
    except TypeError as error:
        raise Fault(f"a map's key or a set's item needs a hash: {error}") from None


def make_set(cls: Any, items: list[Any]) -> Any:
    """Return the items as a `set` or `frozenset`."""
    for item in items:
        check_hashable(item)
    if len(items) > UNWATCHED_ITEMS and set(map(type, items)) != {str}:
        CollisionWatch(_SET_NEIGHBOURS).fill(set(), items)
    return cls(items)
