"""Targets for the codec. An input is two option bytes, then frames with SEPARATOR between them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import ts_wire
from fuzz import differential
from fuzz.differential import exact_buffer
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.generation.choices import SeededChoices
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values

SEPARATOR = b"\xc1\xc1\xc1"
_LARGEST_SEED = 1200


@dataclass
class Unusual(ts_wire.Wire, layout="tagged"):
    """What a user may declare and the protocol does not: no slots, recursion, odd unions."""

    choice: Literal[1, "a"] | float | None = None
    keyed: dict[tuple[int, Any], bytes] = field(default_factory=dict)
    either: ts_wire.ControlOutput | ts_wire.ReadyMessage | bool = False
    rows: tuple[list[float], ...] = ()
    children: "list[Unusual]" = field(default_factory=list)


CLASSES: list[type[ts_wire.Wire]] = [ts_wire.Message, Unusual, *STRUCTS.values()]
_LIMITS = [
    DEFAULT_LIMITS,
    ts_wire.Limits(max_depth=256),
    *(ts_wire.Limits(max_depth=depth) for depth in (1, 2, 3)),
    *(ts_wire.Limits(max_values=count) for count in (12, 40)),
    ts_wire.Limits(max_bytes=400),
    *(ts_wire.Limits(max_memory=size) for size in (1500, 6000)),
]


def _parts(data: bytes) -> tuple[type[ts_wire.Wire], ts_wire.Limits, list[bytes]]:
    kind, bounds = data[:2].ljust(2, b"\0")
    limits = _LIMITS[bounds] if bounds < len(_LIMITS) else DEFAULT_LIMITS
    return CLASSES[kind % len(CLASSES)], limits, data[2:].split(SEPARATOR)


def decoder(data: bytes) -> None:
    """The native core alone, for speed: whatever decodes must encode, and do so stably."""
    cls, limits, frames = _parts(data)
    buffers, token_arrays = [exact_buffer(frame) for frame in frames], len(data) % 2 == 1
    try:
        message = cls.decode_frames(buffers, limits=limits, token_arrays=token_arrays)
    except ts_wire.DecodeError:
        return
    written = message.encode_frames(limits=_LIMITS[1])
    assert cls.decode_frames(written, limits=_LIMITS[1]).encode_frames(limits=_LIMITS[1]) == written


def backends(data: bytes) -> None:
    """Both back ends: on the input, under a tight limit, and with two of its fields swapped."""
    cls, limits, frames = _parts(data)
    message = differential.check_round_trip(cls, frames, limits)
    if not isinstance(message, differential.Refusal) and struct_of(message.__wire__).fields:
        # Coverage cannot steer towards a limit, which changes no path until it is hit.
        tight = _LIMITS[2 + sum(data) % (len(_LIMITS) - 2)]
        differential.check_decode(cls, frames, tight, token_arrays=True)
        differential.check_encode(message, tight)
        fields = struct_of(message.__wire__).fields
        one, other = (fields[index % len(fields)].attribute for index in divmod(data[1], 16))
        values = getattr(message, one), getattr(message, other)
        setattr(message, other, values[0])
        setattr(message, one, values[1])
        differential.check_encode(message, limits)


def seed_messages() -> Iterator[tuple[ts_wire.Wire, Sequence[Any]]]:
    choices = SeededChoices(0)
    for cls, values in itertools.product(CLASSES[1:] * 3, (Values(), SensibleValues())):
        message = values.instance(choices, struct_of(cls.__wire__), {})
        for frames in message.encode_frames(), vary(choices, message):
            if sum(map(len, frames)) <= _LARGEST_SEED:
                yield message, frames


def codec_seeds() -> Iterator[bytes]:
    for number, (message, frames) in enumerate(seed_messages()):
        kind = 0 if isinstance(message, ts_wire.Message) else CLASSES.index(type(message))
        yield bytes([kind, 0 if number % 2 else number % 256]) + SEPARATOR.join(frames)
    for keys in range(50), [(key, 0.5) for key in range(50)]:
        state = ts_wire.SetInternalStateReq(server_args={"": dict.fromkeys(keys)})
        yield bytes(2) + state.encode()
