"""Input that would take too much memory, time or stack, and objects that are not whole yet."""

import bisect
import gc
import os
import random
import re
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass, field
from typing import Any

import msgpack
import pytest

import ts_wire as w
from tests.support import ROOT
from ts_wire.codec import backends, reference
from ts_wire.codec.scanner import Role, scan

pytestmark = pytest.mark.usefixtures("backend")


@dataclass(slots=True)
class Holder(w.Wire):
    value: Any


def holding(count, item):
    return b"\x91\xdd" + count.to_bytes(4, "big") + item * count


ITEMS = ["80", "90", "9190", "810000", "d40100", "a26162", "c4026162", "e0", "cb" + "00" * 8]


@pytest.mark.parametrize("item", ["80", "90", "c0"])
def test_40_mib_of_tiny_values_are_refused_by_default(item):
    with pytest.raises(w.LimitError, match=r"Holder: .* bytes \(Limits.max_memory\)"):
        Holder.decode(holding(40 << 20, bytes.fromhex(item)))


@pytest.mark.parametrize("item", ITEMS)
def test_a_message_that_is_let_in_takes_no_more_than_the_limit(item):
    data = b"\x91\x94" + holding(150, bytes.fromhex(item))[1:] * 4
    Holder.decode(data)
    tracemalloc.start()
    try:
        kept = Holder.decode(data)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    with pytest.raises(w.LimitError, match="max_memory"):
        Holder.decode(data, limits=w.Limits(max_memory=taken))
    assert Holder.decode(data, limits=w.Limits(max_memory=40 * taken)) == kept


def test_memory_is_counted_for_each_value_of_a_buffer_and_leaves_long_bytes_out():
    decoder = w.Decoder(msgpack.packb([bytes(9000)]) * 50, limits=w.Limits(max_memory=1000))
    assert [decoder.read() for _ in range(50)] == [[bytes(9000)]] * 50


def test_both_back_ends_draw_the_line_at_the_same_byte(backend):
    if backend != "native":
        pytest.skip("compares the native core with the reference")
    rng = random.Random(0)
    for _ in range(60):
        kinds = [bytes.fromhex(each) for each in rng.sample([*ITEMS, "c0", "a0", "05", "9f"], 2)]
        items = b"".join(rng.choices(kinds, [200, 1], k=400))
        data = memoryview(holding(rng.choice([100, 400, 400]), b"") + items)
        most_values = rng.choice([450, 10_000])

        def exceeds(limit, on=backends.active, data=data, most_values=most_values):
            return on.exceeds_memory(data, 0, w.Limits(max_memory=limit, max_values=most_values))

        cost = 1 + bisect.bisect(range(1, 1 << 20), False, key=lambda limit: not exceeds(limit))
        assert (exceeds(cost - 1, reference), exceeds(cost, reference)) == (True, False)


def colliding_pairs(count):
    """Pairs of ints with one hash: CPython's mixing of a tuple's items can be run backwards."""
    prime_1, prime_2, prime_5 = 11400714785074694791, 14029467366897019727, 2870177450012600261
    inverse = pow(prime_2, -1, 2**64)
    pairs = []
    for first in range(20 * count):
        mixed = (prime_5 + first * prime_2) % 2**64
        second = -(mixed << 31 | mixed >> 33) * prime_1 * inverse % 2**64
        if second < 2**61 - 1:
            pairs.append((first, second))
    assert len({hash(pair) for pair in pairs}) == 1
    return pairs[:count]


def ints_on_one_path(slots):
    """Distinct hashes: some fill the slots that a dict tries in turn, and others then try them."""
    path = [1]
    while len(path) < slots // 3:
        path.append((5 * path[-1] + 1) % slots)
    taken, early = set(path), set(path[: len(path) // 4])

    def walks_the_path(key):
        slot = key % slots
        while key and slot in taken:
            key >>= 5
            slot = (5 * slot + key + 1) % slots
        return slot in early

    return path + [key for key in range(slots, 32 * slots) if walks_the_path(key)][: slots // 4]


def map_of(keys):
    entries = b"".join(msgpack.packb(key) + b"\xc0" for key in keys)
    return msgpack.Packer().pack_map_header(len(keys)) + entries


@dataclass(slots=True)
class Named(w.Wire, layout="map"):
    value: int = 0


@pytest.mark.parametrize("keys", [colliding_pairs(1000), ints_on_one_path(4096)], ids=len)
def test_keys_that_were_chosen_to_collide_are_refused(keys):
    with pytest.raises(
        w.LimitError, match=r"^Holder\.value: the hashes of this map's keys collide"
    ):
        Holder.decode(b"\x91" + map_of(keys))
    with pytest.raises(w.LimitError, match=r"^Named: the hashes"):
        Named.decode(map_of(keys))


@pytest.mark.parametrize(
    "make",
    [
        int,
        str,
        lambda n: n << 12,
        lambda n: n << 48,
        lambda n: -n,
        lambda n: n / 1024,
        lambda n: (n // 50, n % 50),
        lambda n: n % 40,
        lambda n: random.Random(n).choice([n, str(n)]),
    ],
)
def test_honest_keys_are_not(make):
    keys = [make(number) for number in range(3000)]
    assert Holder.decode(b"\x91" + map_of(keys)).value == dict.fromkeys(keys)


def test_an_error_does_not_grow_through_classes_that_decode_their_own_fields():
    @dataclass
    class Envelope(w.Wire):
        inner: bytes

        def __post_init__(self):
            Envelope.decode(self.inner)

    data = msgpack.packb(["'\"\\"])
    for _ in range(20):
        data = msgpack.packb([data])
    with pytest.raises(w.DecodeError, match=r"Envelope\.inner: expected bytes, got str") as caught:
        Envelope.decode(data)
    assert len(str(caught.value)) < 600


MARK = 987_654_321
sightings = []


def find_holders_of_the_mark():
    """Look, as a memory profiler does, for containers that hold the mark."""
    lists = (each for each in gc.get_objects() if type(each) is list and len(each) == 1)
    marks = [each for each in lists if type(each[0]) is int and each[0] == MARK + 1]
    holders = [each for mark in marks for each in gc.get_referrers(mark) if each is not marks]
    sightings.append([each for each in holders if isinstance(each, (list, dict, tuple, w.Wire))])
    return 0


@dataclass(slots=True)
class Watcher(w.Wire, layout="map"):
    mark: list[int] | None = None
    seen: int = field(default_factory=find_holders_of_the_mark)


@dataclass
class WithoutSlots(w.Wire):
    mark: list[int]
    watcher: Watcher


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[list[int] | Watcher], [[MARK], {}]),
        (tuple[list[int], Watcher], [[MARK], {}]),
        (dict[str, list[int] | Watcher], {"a": [MARK], "b": {}}),
        (Watcher, {"mark": [MARK]}),
        (WithoutSlots, [[MARK], {}]),
    ],
    ids=["list", "tuple", "dict", "struct", "struct without slots"],
)
def test_no_other_code_finds_a_container_until_it_is_whole(backend, kind, value):
    if backend != "native":
        pytest.skip("the reference's containers are ordinary Python objects at every moment")
    # The test's own copies of the mark must not be found.
    data = msgpack.packb(value).replace(msgpack.packb(MARK), msgpack.packb(MARK + 1))
    sightings.clear()
    whole = w.Decoder(data).read(kind)
    assert sightings == [[]]
    find_holders_of_the_mark()
    assert [each is whole or each == vars(whole) for each in sightings.pop()] == [True]


ON_A_SMALL_STACK = """
import dataclasses, sys, threading, typing
import ts_wire as w

@dataclasses.dataclass(slots=True)
class Tree(w.Wire):
    child: "Tree | None"

@dataclasses.dataclass
class Envelope(w.Wire):
    inner: bytes

    def __post_init__(self):
        Envelope.decode(self.inner)

limits = w.Limits(max_depth=256)

def attempt(data, kind):
    try:
        encoder = w.Encoder(limits=limits)
        encoder.write(w.Decoder(data, limits=limits).read(kind), kind)
        print("same" if encoder.getvalue() == data else "different")
    except w.WireError as error:
        print("stack" if "stack" in str(error) else "refused")

def run():
    for level, kind in (b"\\x91", typing.Any), (b"\\x81\\xa1k", typing.Any), (b"\\x91", Tree):
        for depth in 128, 256:
            attempt(level * depth + b"\\xc0", kind)
    attempt(b"\\x91" * 256 + b"\\xcd\\x01\\x00", Tree)
    data = b"\\xc0"
    for _ in range(100):
        data = b"\\x91\\xc5" + len(data).to_bytes(2, "big") + data
    attempt(data, Envelope)

# Python 3.14 cannot compile an annotation on so small a stack.
Tree(None).encode()
threading.stack_size(int(sys.argv[1]) << 10)
thread = threading.Thread(target=run)
thread.start()
thread.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have larger smallest stacks")
@pytest.mark.parametrize(("kib", "default_depth"), [(32, "(same|stack)"), (64, "same")])
def test_the_deepest_values_do_not_overflow_a_small_stack(backend, kib, default_depth):
    if backend != "native":
        pytest.skip("how much stack Python code takes is Python's matter")
    python_reserve = 32 if sys.version_info >= (3, 14) else 0
    if (kib + python_reserve) << 10 < os.sysconf("SC_THREAD_STACK_MIN"):
        pytest.skip("this system has no stacks that small")
    command = [sys.executable, "-c", ON_A_SMALL_STACK, str(kib + python_reserve)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    # Whether 256 levels fit depends on the compiler. The default 128 must fit 64 KiB.
    expected = f"({default_depth} (same|stack) )" * 3 + "(refused|stack) (stack|refused)"
    assert re.fullmatch(expected, " ".join(done.stdout.split())), done.stdout + done.stderr


def test_the_scanner_does_not_read_a_refused_payload_piece_by_piece():
    data = holding(2, holding(26 << 20, b"\x80")[1:])
    (span,) = scan(Holder.__wire__.node, data, fault=0, most_items=8)
    assert (span.role, span.end) == (Role.UNREADABLE, len(data))
