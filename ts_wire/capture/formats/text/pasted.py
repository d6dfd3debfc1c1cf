"""Text that somebody pasted: hex, base64, dumps and literals, alone or among the lines of a log."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ts_wire.capture.dialects import recognition
from ts_wire.capture.dialects.recognition import TYPE_BYTES, starts_like_message
from ts_wire.capture.findings import Coverage
from ts_wire.capture.formats.raw import read_raw
from ts_wire.capture.formats.text import literals
from ts_wire.capture.message import CapturedMessage
from ts_wire.text import quoted

_HEX_NOISE = re.compile(r"0[xX]|\\x|[\s:,;_-]")
_SHORT_BYTE = re.compile(r"\b0[xX]([0-9a-fA-F])\b")
_HEX = re.compile(r"[0-9a-fA-F]*")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*={0,2}")
_PAIR = r"(?:0[xX]|\\x)?[0-9a-fA-F]{2}"
_HEX_RUN = re.compile(
    rf"\b(?:0[xX])?[0-9a-fA-F]{{12,}}\b|(?<!\w){_PAIR}(?:(?:[ :]|, ?|(?=\\)){_PAIR}){{5,}}\b"
)
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]{12,}={0,2}")
_LINE_COMMENT = re.compile(r"^\s*(?:#|```|\$ ).*")
_HEAD = 96


class Digits(NamedTuple):
    """A way to write bytes as a run of characters."""

    name: str
    alphabet: re.Pattern[str]
    clean: Callable[[str], str]
    decode: Callable[[str], bytes]


def _unwrapped(line: str) -> str:
    return _LINE_COMMENT.sub("", line).strip(" \t,\"'`")


def _clean_hex(line: str) -> str:
    if _HEX.fullmatch(line):
        return line
    return _HEX_NOISE.sub("", _SHORT_BYTE.sub(r"0\1", _unwrapped(line)))


def _clean_base64(line: str) -> str:
    return "".join(_unwrapped(line).split())


def _from_base64(text: str) -> bytes:
    text = text.rstrip("=")
    return base64.urlsafe_b64decode(text[: len(text) - (len(text) % 4 == 1)] + "===")


HEX = Digits("hex", _HEX, _clean_hex, lambda text: bytes.fromhex(text[: len(text) & ~1]))
BASE64 = Digits("base64", _BASE64, _clean_base64, _from_base64)


def is_written_in(digits: Digits, lines: Iterable[str]) -> bool:
    return all(digits.alphabet.fullmatch(digits.clean(line)) for line in lines)


def read_digits(digits: Digits, lines: Iterable[str], coverage: Coverage) -> Iterator[bytes]:
    """Yield runs of bytes. A line continues the one before, unless either is plainly a message."""
    parts: list[str] = []
    first = 0

    def finish() -> Iterator[bytes]:
        text = "".join(parts)
        parts.clear()
        if digits is HEX and len(text) % 2:
            reason = f"line {first}: {len(text):,} hex digits, an odd number; the last was dropped"
            coverage.findings.fault("unreadable", reason)
        if data := digits.decode(text):
            yield data

    for number, line in enumerate(lines, 1):
        text = digits.clean(line)
        if not digits.alphabet.fullmatch(text):
            yield from finish()
            found = list(find_runs(line, [digits]))
            yield from found
            if not found:
                reason = f"line {number} is not {digits.name}: {quoted(line.strip())}"
                hint = "; od -v prints repeated lines in full" if line.strip() == "*" else ""
                coverage.findings.fault("unreadable", reason + hint)
        elif text:
            if parts and _ends_before(digits, parts, text):
                yield from finish()
            first = first if parts else number
            parts.append(text)
    yield from finish()


def _ends_before(digits: Digits, parts: list[str], text: str) -> bool:
    if len(parts) == 1:
        previous = digits.decode(parts[0])
        if previous in TYPE_BYTES and digits is HEX:
            return False
        if len(previous) > 1 and recognition.is_one_value(previous):
            return True
    following = digits.decode(text[:_HEAD])
    if parts[-1].endswith("="):
        return True
    # In wrapped text a line may start with any byte, so only a tag or the like counts.
    return following[:1] not in TYPE_BYTES and starts_like_message(following)


def find_runs(line: str, ways: Iterable[Digits] = (HEX, BASE64)) -> Iterator[bytes]:
    """Yield the messages that stand in a line among other words."""
    for digits in ways:
        for run in (_HEX_RUN if digits is HEX else _BASE64_RUN).finditer(line):
            text = digits.clean(run[0])
            # Words before it, such as a time of day, may look like hex too.
            for start in range(0, min(len(text), 24), 2) if digits is HEX else (0,):
                head = digits.decode(text[start : start + _HEAD])
                if starts_like_message(head) and (not start or head[:1] not in TYPE_BYTES):
                    data = digits.decode(text[start:])
                    # In "... c0 c3 24 bytes", the number is no part of it.
                    has_tail = " " in run[0] and recognition.is_one_value(data[:-1])
                    yield data[:-1] if has_tail else data
                    break


def read_literals(lines: Iterable[str], python: bool, numbers: bool) -> Iterator[CapturedMessage]:
    """Yield the messages among any other text. With both kinds, hex and base64 count too."""
    for _, text in literals.statements(lines):
        found = [
            message
            for frames, is_alone in literals.find_literals(text, python, numbers)
            for message in _messages_of(frames, is_alone and _may_be_bytes(text, frames))
        ]
        if python and numbers and not found:
            found = [message for run in find_runs(text) for message in read_raw([run])]
        yield from found


def _may_be_bytes(text: str, frames: list[bytes]) -> bool:
    """A bare list of small numbers is more likely token ids."""
    return "b'" in text or 'b"' in text or any(frame[:1] >= b"\x80" for frame in frames)


def _messages_of(frames: list[bytes], is_certain: bool) -> Iterator[CapturedMessage]:
    engine = None
    if len(frames) > 1 and len(frames[0]) == 2:
        engine, frames = int.from_bytes(frames[0], "little"), frames[1:]
    head = b"".join(frame[:_HEAD] for frame in frames[:2])
    if not head or not (
        is_certain or starts_like_message(head) or recognition.may_be_message(frames[0])
    ):
        return
    if len(frames) == 1:
        yield from (replace(message, engine=engine) for message in read_raw(frames))
    elif len(frames[0]) > 1 and all(map(starts_like_message, frames[1:])):
        yield from (CapturedMessage([frame]) for frame in frames)
    else:
        yield CapturedMessage(frames, engine=engine)
