"""The kernels for token ids, each against the reference. An input is the items of a prompt."""

import array
import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgpack

import ts_wire
from fuzz.differential import Refusal, attempt, each_kernel, exact_buffer
from ts_wire.codec import payloads, reference
from ts_wire.codec.annotations import PROMPT
from ts_wire.codec.formats import read_head
from ts_wire.codec.limits import DEFAULT_LIMITS


@dataclass(slots=True)
class Prompt(ts_wire.Wire):
    """The ids come last, so a kernel that reads too far leaves the input."""

    ids: Annotated[list[int], PROMPT]


def kernels(data: bytes) -> None:
    """The first byte says how many items fewer or more than there are the header announces."""
    items = data[1:]
    count = max(0, _count_items(items) - _shortfall(data[:1]))
    payload = msgpack.Packer().pack_array_header(count) + items
    # An array of two makes what follows the ids an unknown field, and not trailing bytes.
    check_reading((b"\x91" if _shortfall(data[:1]) != 1 else b"\x92") + payload)
    code = "iiiiIqQhHbB"[len(data) % 11]
    size = array.array(code).itemsize
    check_writing(array.array(code, items[: len(items) // size * size]))


def _shortfall(option: bytes) -> int:
    return int.from_bytes(option, "big", signed=True) // 4


def _count_items(items: bytes) -> int:
    count = at = 0
    while head := read_head(items, at):
        count, at = count + 1, head.body + head.length
    return count


def check_reading(payload: bytes) -> None:
    """Every kernel gives the reference's values, errors and re-encoded bytes, as list and array."""
    node, buffer = Prompt.__wire__.node, exact_buffer(payload)
    decode: Any = payloads.decode_payload
    as_list = attempt(ts_wire.DecodeError, decode, reference, node, payload, None, DEFAULT_LIMITS)
    if isinstance(as_list, Refusal):
        for _ in each_kernel():
            for token_arrays in False, True:
                refusal = attempt(
                    ts_wire.DecodeError, Prompt.decode, buffer, token_arrays=token_arrays
                )
                assert refusal == as_list
        return
    as_array = as_list.ids
    with contextlib.suppress(OverflowError):
        as_array = array.array("i", as_list.ids)
    written = reference.encode(node, as_list, None, DEFAULT_LIMITS)
    for _ in each_kernel():
        for token_arrays, expected in (False, as_list.ids), (True, as_array):
            prompt = Prompt.decode(buffer, token_arrays=token_arrays)
            assert prompt.ids == expected
            assert prompt.encode() == written


def check_writing(ids: Any) -> None:
    expected = msgpack.packb([ids.tolist()])
    for _ in each_kernel():
        assert Prompt(ids).encode() == expected
        assert Prompt(ids.tolist()).encode() == expected


# Ids at the edges of each width, and ids whose bytes look like the markers of other ids.
AWKWARD_IDS = [0, 127, 128, 255, 256, 257, 65_535, 65_536, 2**18 - 1, 2**18, 2**30, 2**31 - 1]
AWKWARD_IDS += [0xCC, 0xCD, 0xCE, 0xCCCC, 0xCDCD, 0xCECE, 0xCECD, 0x1CECC, 0xCECECE, 0x4ECDCCCE]


def kernel_seeds() -> Iterator[bytes]:
    rng = random.Random(0)
    for count in 20, 70, 130, 280:
        for choices in range(128), range(150_000), AWKWARD_IDS, [*AWKWARD_IDS * 9, -1, 2**31]:
            ids = rng.choices(choices, k=count)
            yield b"\0" + b"".join(map(msgpack.packb, ids))
            yield b"\0" + array.array("i", [each % 2**31 for each in ids]).tobytes()
