"""Messages among other text: literals, lists of numbers, hex and base64."""

import functools
import re
from collections.abc import Iterator

from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.recognition import starts_like_message
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source, plain
from ts_wire.capture.formats.text import literals, mangled
from ts_wire.capture.formats.text.digits import find_runs
from ts_wire.capture.formats.text.literals import Found
from ts_wire.capture.formats.text.wrapping import unwrapped
from ts_wire.capture.message import CapturedMessage

_HEAD = 96
_MAY_HOLD_LITERAL = re.compile(r"""[bB]['"]|[\[{(]\s*[-0-9a-fA-F]""")
_NOT_TEXT = re.compile(r"[\x00-\x07\x0e-\x1a\ufffd]")
# Enough lines to see that a log has messages, or that it is text.
_SAMPLED_LINES, _LINES_OF_TEXT = 200, 8


def _fit(sample: Sample) -> Fit:
    """A log may hold control characters and bytes of another encoding, but only a few."""
    text = sample.text.strip("\0")
    share = len(_NOT_TEXT.findall(text)) / len(text) if text else 1
    lines = text.split("\n")
    if share < 0.01 and len(lines) >= _LINES_OF_TEXT and text[:1] == "\ufffd":
        return Fit.PLAUSIBLE
    if share:
        sampled = map(literals.with_byte_literals, lines[:_SAMPLED_LINES] + lines[-2:])
        if any(_frames_in(line, True, True) for line in sampled):
            return Fit.LIKELY
    return Fit.POSSIBLE if share < 0.1 or mangled.MANGLED_TEXT.search(text) else Fit.NONE


def _read(python: bool, numbers: bool, source: Source) -> Iterator[CapturedMessage]:
    """With both kinds of literal, hex and base64 count too."""
    find = functools.partial(_frames_in, python=python, numbers=numbers)
    lines = map(literals.with_byte_literals, map(plain, source.lines()))
    for number, text in literals.statements(unwrapped(lines, find, source.coverage)):
        place, found = f"line {number}: ", _found_in(text, python, numbers)
        for each in found:
            payload = max(each.frames[:5], key=len)
            if not mangled.is_reported_as_mangled(payload, source.coverage, place):
                yield from _messages_of(each, source)
        if not found and mangled.MANGLED_TEXT.search(text):
            mangled.report_lost_bytes(source.coverage, place)


LOG = InputFormat("log", _fit, functools.partial(_read, True, True))
# These are a log in which only one kind of literal counts, so only `--format` chooses them.
PYTHON = InputFormat("python", lambda _: Fit.NONE, functools.partial(_read, True, False))
LIST = InputFormat("list", lambda _: Fit.NONE, functools.partial(_read, False, True))


def _frames_in(text: str, python: bool, numbers: bool) -> list[list[bytes]]:
    return [found.frames for found in _found_in(text, python, numbers)]


def _found_in(text: str, python: bool, numbers: bool) -> list[Found]:
    found = []
    if _MAY_HOLD_LITERAL.search(text):
        has_bytes = "b'" in text or 'b"' in text
        candidates = literals.find_literals(text, python, numbers)
        found = [each for each in candidates if _is_message(each, has_bytes)]
    if python and numbers and not found:
        return [Found([run], False, False) for run in find_runs(text)]
    return found


def _is_message(found: Found, has_bytes: bool) -> bool:
    frames = _without_identity(found.frames)
    head = b"".join(frame[:_HEAD] for frame in frames[:2])
    # A bare list of small numbers is more likely token ids.
    if found.is_alone and head and (has_bytes or any(frame[:1] >= b"\x80" for frame in frames)):
        return True
    if starts_like_message(head) or mangled.is_mangled(head) or _events_in(found.frames):
        return True
    return recognition.may_be_message(frames[0] or shapes.payload_of(frames))


def _events_in(frames: list[bytes]) -> list[bytes] | None:
    """Return the frames of a batch of KV events. Its publisher logs a replay with an identity."""
    if len(frames) > 3 and frames[0] and not frames[1]:
        frames = frames[1:]
    has_shape = len(frames) == 3 or (len(frames) == 4 and not frames[0])
    if not has_shape or len(frames[-2]) != shapes.SEQUENCE_BYTES or starts_like_message(frames[0]):
        return None
    return frames if shapes.is_container(frames[-1]) else None


def _without_identity(frames: list[bytes]) -> list[bytes]:
    return frames[1:] if len(frames) > 1 and len(frames[0]) == 2 else frames


def _messages_of(found: Found, source: Source) -> list[CapturedMessage]:
    if events := _events_in(found.frames):
        return [CapturedMessage(events, socket="events", sender="engine")]
    frames = _without_identity(found.frames)
    engine = None if frames is found.frames else int.from_bytes(found.frames[0], "little")
    if len(frames) > 1 and len(frames[0]) > 1 and all(map(starts_like_message, frames[1:])):
        return [CapturedMessage([frame]) for frame in frames]
    messages = list(source.read_bytes(frames[0])) if len(frames) == 1 else []
    # A frame holds one message. Any further bytes in it are a fault of its sender.
    if len(frames) > 1 or (len(messages) > 1 and (found.is_list or engine is not None)):
        return [CapturedMessage(frames, engine=engine)]
    for message in messages if engine is not None else ():
        message.engine = engine
    return messages
