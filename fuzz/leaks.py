"""Looks for growth in memory and in reference counts: python -m fuzz.leaks [COUNT]"""

import contextlib
import dataclasses
import gc
import itertools
import resource
import sys
from collections.abc import Iterator
from random import Random
from typing import Any

import ts_wire
from fuzz import against_msgspec
from ts_wire.codec.annotations import struct_of
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.generation.choices import SeededChoices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues

# One leak for each pass over the cases is far above this; the interpreter's own churn is below.
_NOISE = 5
_BLOCK_NOISE = 200
_RESIDENT_NOISE_KB = 8 << 10


@dataclasses.dataclass
class _Case:
    message: Any
    frames: list[bytes]
    wrong_message: Any
    wrong_frames: list[bytes]


def _cases(count: int) -> Iterator[_Case]:
    choices = SeededChoices(0)
    classes = [cls for cls in reversed(STRUCTS.values()) if struct_of(cls.__wire__).fields]
    for cls in itertools.islice(itertools.cycle(classes), count):
        struct = struct_of(cls.__wire__)
        message = SensibleValues().instance(choices, struct, {})
        wrong: Any = {choices.pick(struct.fields).attribute: [{"key": [1, 2**64]}]}
        frames = wrong_frames = vary(choices, message)
        with contextlib.suppress(ts_wire.DecodeError):
            while True:
                wrong_frames = damage(choices, frames)
                cls.decode_frames(wrong_frames)
        yield _Case(message, frames, dataclasses.replace(message, **wrong), wrong_frames)


def _drop_in_inputs(count: int) -> Iterator[bytes]:
    rng = Random(0)
    for data in itertools.islice(against_msgspec.drop_in_seeds(), count):
        yield from (data, data[:2] + against_msgspec.damaged(rng, data[2:]))


def _run(cases: list[_Case], inputs: list[bytes], count: int) -> None:
    pairs = zip(itertools.cycle(cases), itertools.cycle(inputs))
    for case, data in itertools.islice(pairs, count):
        against_msgspec.relay(data)
        cls = type(case.message)
        dataclasses.replace(cls.decode_frames(case.frames)).encode_frames()
        case.message.encode()
        with contextlib.suppress(ts_wire.DecodeError):
            cls.decode_frames(case.wrong_frames)
        with contextlib.suppress(ts_wire.EncodeError):
            case.wrong_message.encode_frames()


def _reachable(roots: list[Any]) -> list[Any]:
    found = {id(each): each for each in roots}
    for each in roots:
        if not isinstance(each, type):
            children = [child for child in gc.get_referents(each) if id(child) not in found]
            found.update({id(child): child for child in children})
            roots += children
    return roots


def growth(count: int) -> dict[str, int]:
    """Return what grew, or shrank, over `count` good and `count` bad messages in each direction."""
    cases = list(_cases(min(count // 20, 10 * len(STRUCTS))))
    inputs = list(_drop_in_inputs(len(cases) // 2))
    watched = _reachable([None, True, False, ts_wire.Limits, dataclasses.MISSING, *cases, *inputs])
    before, after = [0] * len(watched), [0] * len(watched)

    def measure(counts: list[int]) -> tuple[int, int]:
        gc.collect()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        blocks = sys.getallocatedblocks()
        counts[:] = map(float, map(sys.getrefcount, watched))  # type: ignore[arg-type]
        return blocks, resident

    for counts in after, before:  # fills the caches, and both lists
        _run(cases, inputs, 3 * len(cases))
        measure(counts)
    blocks, resident = measure(before)
    _run(cases, inputs, count)
    later_blocks, later_resident = measure(after)
    changes = {
        f"references to {each!r:.60}": int(new - old)
        for each, old, new in zip(watched, before, after, strict=True)
        if abs(new - old) > _NOISE
    }
    if later_blocks - blocks > _BLOCK_NOISE:
        changes["allocated blocks"] = later_blocks - blocks
    if later_resident - resident > _RESIDENT_NOISE_KB:
        changes["resident kB"] = later_resident - resident
    return changes


if __name__ == "__main__":
    messages = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    found = growth(messages)
    print(f"{messages:,} good and {messages:,} bad messages each way: {found or 'no growth'}")
    sys.exit(bool(found))
