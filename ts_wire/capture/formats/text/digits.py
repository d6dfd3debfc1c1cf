"""Hex and base64: a message a line, a frame a line, or wrapped."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgpack

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.recognition import TYPE_BYTES, starts_like_message
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source, plain
from ts_wire.capture.formats.limits import Extent
from ts_wire.capture.formats.pcap import PCAP
from ts_wire.capture.formats.recording import RECORDING
from ts_wire.capture.formats.text.mangled import is_mangled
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
# A tensor is an array of three, whose first item is a dtype: torch's name, or NumPy's.
_TENSOR = re.compile(rb"\x93[\xa3-\xb4](?:[<>|=][a-zA-Z]\d|bool|(?:b?float|u?int|complex)\d)")
_LONGEST_TENSOR_WITHOUT_DATA = 256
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


HEX_DIGITS = Digits("hex", _HEX, _clean_hex, lambda text: bytes.fromhex(text[: len(text) & ~1]))
BASE64_DIGITS = Digits("base64", _BASE64, _clean_base64, _from_base64)


def _starts_as_message(digits: Digits, text: str) -> bool:
    """Return whether the first line is all digits, and starts a message or a file of them."""
    lines = [line for line in map(digits.clean, text[:4096].splitlines()) if line]
    first = digits.clean(text.lstrip().partition("\n")[0])
    head = "".join(lines)[:64]
    if not (digits.alphabet.fullmatch(first) and lines):
        return False
    if digits.alphabet.fullmatch(head):
        data = digits.decode(head)
    elif digits.alphabet.fullmatch(lines[0]):
        data = b"".join(
            digits.decode(line) for line in lines[:2] if digits.alphabet.fullmatch(line)
        )
    else:
        return False
    is_file = Fit.CERTAIN in (each.fit(Sample(data, False)) for each in (PCAP, RECORDING))
    return is_file or starts_like_message(data)


def _hex_fit(sample: Sample) -> Fit:
    if _starts_as_message(HEX_DIGITS, sample.text):
        return Fit.STARTS_AS_MESSAGE
    is_hex = all(_HEX.fullmatch(_clean_hex(line)) for line in sample.text.splitlines())
    return Fit.PLAUSIBLE if is_hex and sample.text.strip() else Fit.NONE


def _base64_fit(sample: Sample) -> Fit:
    if _starts_as_message(BASE64_DIGITS, sample.text):
        return Fit.STARTS_AS_MESSAGE
    lines = sample.text.split()
    if not lines or not all(_BASE64.fullmatch(line.strip()) for line in sample.text.splitlines()):
        return Fit.NONE
    # Any word is base64, so ask for bytes that start an array or a map.
    return Fit.PLAUSIBLE if shapes.is_container(_from_base64(lines[0][:4])) else Fit.NONE


def _read(digits: Digits, source: Source) -> Iterator[CapturedMessage]:
    """A run is a message or several, unless it is one of the frames of a message."""
    frames: list[bytes] = []
    wanted = 0
    for run in _runs(digits, map(plain, source.lines()), source.coverage):
        if frames and wanted > 0 and not starts_like_message(run):
            frames.append(run)
            wanted -= 1
        elif len(frames) == 1 and frames[0] in TYPE_BYTES and shapes.is_one_value(run):
            frames, wanted = [*frames, run], _frames_named_in(run)
        else:
            yield from _messages_of(frames, source)
            frames, wanted = [run], _frames_named_in(run)
    yield from _messages_of(frames, source)


HEX = InputFormat("hex", _hex_fit, lambda source: _read(HEX_DIGITS, source))
BASE64 = InputFormat("base64", _base64_fit, lambda source: _read(BASE64_DIGITS, source))


def _messages_of(frames: list[bytes], source: Source) -> Iterable[CapturedMessage]:
    if len(frames) == 1:
        return source.read_bytes(frames[0])
    return [CapturedMessage(frames)] if frames else []


def _frames_named_in(payload: bytes) -> int:
    """Return the highest frame index among the tensors of a payload, or 0."""
    highest = 0
    for match in _TENSOR.finditer(payload):
        unpacker = msgpack.Unpacker(max_buffer_size=_LONGEST_TENSOR_WITHOUT_DATA)
        unpacker.feed(payload[match.start() : match.start() + _LONGEST_TENSOR_WITHOUT_DATA])
        try:
            data = unpacker.unpack()[2]
        except (ValueError, TypeError, msgpack.UnpackException):
            continue
        highest = max(highest, data) if type(data) is int else highest
    return highest if highest and shapes.is_one_value(payload) else 0


def _runs(digits: Digits, lines: Iterable[str], coverage: Coverage) -> Iterator[bytes]:
    """Yield runs of bytes. A line continues the one before, unless either is plainly a frame."""
    parts: list[str] = []
    extent, frames_to_come = Extent(0), 0

    def finish() -> Iterator[bytes]:
        text = "".join(parts)
        parts.clear()
        if digits is HEX_DIGITS and len(text) % 2:
            reason = f"{len(text):,} hex digits, an odd number; the last was dropped"
            coverage.findings.fault("unreadable", f"line {extent.first_line}: {reason}")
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
            if parts and (frames_to_come or _ends_before(digits, parts, text)):
                for run in finish():
                    frames_to_come = max(frames_to_come - 1, _frames_named_in(run), 0)
                    yield run
            if not parts:
                extent = Extent(number)
            extent.add(text)
            parts.append(text)
    yield from finish()


def _ends_before(digits: Digits, parts: list[str], text: str) -> bool:
    if len(parts) == 1:
        previous = digits.decode(parts[0])
        if previous in TYPE_BYTES and digits is HEX_DIGITS:
            payload = digits.decode(text)
            return len(payload) > 1 and shapes.is_one_value(payload)
        if len(previous) > 1 and shapes.is_one_value(previous):
            return True
    if parts[-1].endswith("="):
        return True
    # In wrapped text a line may start with any byte, so only a tag or the like counts.
    following = digits.decode(text[:_HEAD])
    return following[:1] not in TYPE_BYTES and starts_like_message(following)


def find_runs(line: str, ways: Iterable[Digits] = (HEX_DIGITS, BASE64_DIGITS)) -> Iterator[bytes]:
    """Yield the messages that stand in a line among other words."""
    for digits in ways:
        for run in (_HEX_RUN if digits is HEX_DIGITS else _BASE64_RUN).finditer(line):
            text = digits.clean(run[0])
            # Words before it, such as a time of day, may look like hex too.
            for start in range(0, min(len(text), 24), 2) if digits is HEX_DIGITS else (0,):
                head = digits.decode(text[start : start + _HEAD])
                is_message = starts_like_message(head) or is_mangled(head)
                if is_message and (not start or head[:1] not in TYPE_BYTES):
                    data = digits.decode(text[start:])
                    # In "... c0 c3 24 bytes", the number is no part of it.
                    has_tail = " " in run[0] and shapes.is_one_value(data[:-1])
                    yield data[:-1] if has_tail else data
                    break
