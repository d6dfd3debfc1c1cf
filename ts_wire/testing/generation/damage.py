"""What happens to bytes on a bad day."""

from collections.abc import Sequence

from ts_wire.codec import plan, reference
from ts_wire.codec.formats import Format, read_head
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.testing.generation.choices import Choices, rarely
from ts_wire.testing.generation.values import DEEPEST, Values

_HOSTILE_VALUES = (
    b"\xc1",  # the one byte that starts no value
    b"\xa2\xc3\x28",  # not UTF-8
    b"\xa3\xed\xa0\x80",  # a surrogate
    b"\xdd\xff\xff\xff\xff",  # headers that announce 2**32 - 1
    b"\xdf\xff\xff\xff\xff",
    b"\xdb\xff\xff\xff\xff",
    b"\xc9\xff\xff\xff\xff\x03",
    b"\x81\x80\xc0",  # a map as a key
    b"\x91" * 300 + b"\xc0",
)
_MOST_TOKENS = 4096


def damage(choices: Choices, frames: Sequence[bytes]) -> list[bytes]:
    """Return `frames` with one to three faults."""
    damaged = list(frames)
    for _ in range(choices.integer(1, 3)):
        if len(damaged) > 1 and rarely(choices, 4):
            index = choices.integer(1, len(damaged) - 1)
            damaged[index : index + 1] = choices.pick([[], [damaged[index][1:]], [b""]])
        else:
            damaged[0] = _damage_payload(choices, damaged[0])
    return damaged if damaged != list(frames) else [frames[0][:-1], *frames[1:]]


def _damage_payload(choices: Choices, payload: bytes) -> bytes:
    start, end = choices.pick(_tokens(payload))
    at = choices.integer(0, max(len(payload) - 1, 0))
    match choices.pick(("cut", "append", "flip", "replace", "insert", "drop", "hostile")):
        case "cut":
            return payload[:at]
        case "append":
            return payload + (choices.binary() or b"\0")
        case "flip":
            return payload[:at] + bytes([choices.integer(0, 255)]) + payload[at + 1 :]
        case "replace":
            return payload[:start] + _any_value(choices) + payload[end:]
        case "insert":
            return payload[:start] + _any_value(choices) + payload[start:]
        case "drop":
            return payload[:start] + payload[end:]
        case _:
            return payload[:start] + choices.pick(_HOSTILE_VALUES) + payload[end:]


def _any_value(choices: Choices) -> bytes:
    value = Values().make(choices, plan.ANY, DEEPEST - 1)
    return reference.encode(plan.ANY, value, None, DEFAULT_LIMITS)


def _tokens(payload: bytes) -> list[tuple[int, int]]:
    """Return where each scalar, and each container's header, starts and ends."""
    spans, offset = [(0, 0)], 0
    while len(spans) < _MOST_TOKENS and (head := read_head(payload, offset)) is not None:
        end = head.body + (0 if head.format in (Format.ARRAY, Format.MAP) else head.length)
        spans.append((offset, end))
        offset = end
    return spans
