"""Raw bytes: one message, or several in a row.

Nothing but msgpack's own structure says where a message ends. One that was cut off takes the next
ones for its fields, so where a value is broken, it is taken to end at the next known tag.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import msgpack

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.recognition import TYPE_BYTES
from ts_wire.capture.formats import limits
from ts_wire.capture.formats.binary import read_some
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.formats.text import mangled
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.formats import is_pickle
from ts_wire.frames import ENGINE_CORE_DEAD

# A pattern that starts with a set of bytes lets `re` skip all others quickly.
_NEXT_MESSAGE = re.compile(
    rb"[\x81-\x9f\xdc-\xdeE](?<=(?=%b).)" % recognition.SURE_START, re.DOTALL
)
_ZMTP = re.compile(
    rb"\xff.{8}\x7f\x03|\x04.\x05READY|\x01\x01[\x00-\x03]%b%b|%b%b"
    % (recognition.ZMTP_FRAME, rb"[\x90-\x9f\xdc]", recognition.ZMTP_FRAME, recognition.PAYLOAD),
    re.DOTALL,
)
_FIRST_WINDOW = 1 << 10
_LONGEST_TAG = 128
# Broken messages may make us read this much in vain, and this many times the good bytes more.
_WASTE_BYTES, _WASTE_FACTOR = 1 << 24, 4


def _fit(sample: Sample) -> Fit:
    head = sample.head
    if head.startswith(ENGINE_CORE_DEAD):
        return Fit.CERTAIN
    if recognition.may_be_message(head) or _ZMTP.match(head):
        return Fit.DISTINCTIVE
    if mangled.is_mangled(head):
        return Fit.PLAUSIBLE
    if _NEXT_MESSAGE.search(head.replace(ENGINE_CORE_DEAD, b"")):
        return Fit.PLAUSIBLE
    # Text may start with such a byte only if its encoding is a code page.
    return Fit.POSSIBLE if head[:1] >= b"\x80" and sample.text[:1] == "\ufffd" else Fit.FALLBACK


def _read(source: Source) -> Iterator[CapturedMessage]:
    return read_raw(iter(lambda: read_some(source.stream), b""), source.coverage)


RAW = InputFormat("raw", _fit, _read, is_binary=True)


def read_raw(chunks: Iterable[bytes], coverage: Coverage) -> Iterator[CapturedMessage]:
    """Yield the messages. Bytes copied from a TCP stream may still have their ZMTP headers."""
    rest, head = iter(chunks), b""
    while len(head) < _FIRST_WINDOW and (chunk := next(rest, b"")):
        head += chunk
    if mangled.is_reported_as_mangled(head, coverage):
        return
    if recognition.starts_like_message(head) or not _ZMTP.match(head):
        splitter = _Splitter(chain([head], rest))
        yield from map(CapturedMessage, splitter)
        if splitter.broken > limits.BROKEN_MESSAGES:
            coverage.findings.fault(
                "limit",
                f"{splitter.broken:,} messages are cut off or broken, and those past the limit of "
                f"{limits.BROKEN_MESSAGES:,} are left out",
            )
        return
    from ts_wire.capture.formats.zmtp import ZmtpReader

    reader = ZmtpReader(from_start=False)
    for chunk in chain([head], rest):
        yield from map(CapturedMessage, reader.feed(chunk))
        if reader.oversized:
            limit = limits.in_mebibytes(limits.MESSAGE_BYTES)
            raise limits.PastLimitError(f"a message is past the limit of {limit}")
    if reader.broken_frames:
        coverage.findings.fault("unreadable", "these bytes break ZMTP's framing")
    if reader.unfinished:
        yield CapturedMessage(reader.partial_frames())


def split_raw(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield the frames of each message. A broken one reaches up to the start of the next.

    Raises:
        PastLimitError: A message does not end within the limit.
    """
    return iter(_Splitter(chunks))


class _Splitter:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._data, self._is_all = iter(chunks), b"", False
        # How much more may be read past the end of broken messages. It keeps the work linear.
        self._allowance = _WASTE_BYTES
        # No known tag starts in this range of the data, so no search need pass over it again.
        self._searched = range(0)
        self._ends_at_next_tag = False
        self.broken = 0

    def __iter__(self) -> Iterator[list[bytes]]:
        at = passed = 0
        while at < len(self._data) or not self._is_all:
            data = self._data
            start = at + 1 if _has_type_byte(data, at) else at
            end = self._end_of_message(start) if start < len(data) else None
            if end is not None and (self._is_all or end + len(ENGINE_CORE_DEAD) <= len(data)):
                if self._ends_at_next_tag:
                    self.broken += 1
                if not self._ends_at_next_tag or self.broken <= limits.BROKEN_MESSAGES:
                    yield [data[at:start], data[start:end]] if start > at else [data[at:end]]
                self._allowance += _WASTE_FACTOR * (end - at)
                at = end
            elif len(data) - at > limits.UNFRAMED_BYTES:
                limit = limits.in_mebibytes(limits.UNFRAMED_BYTES)
                raise limits.PastLimitError(
                    f"the message at byte {passed + at:,} does not end within the limit of {limit}"
                )
            else:
                self._read_more(at)
                passed, at = passed + at, 0

    def _read_more(self, at: int) -> None:
        """Keep what starts at `at`, and double it, so that a long message costs linear time."""
        more = [self._data[at:]]
        wanted = max(1, min(len(more[0]), limits.UNFRAMED_BYTES + 1 - len(more[0])))
        while wanted > 0 and not self._is_all:
            more.append(next(self._chunks, b""))
            wanted, self._is_all = wanted - len(more[-1]), not more[-1]
        self._data = b"".join(more)
        self._searched = range(self._searched.start - at, self._searched.stop - at)

    def _end_of_message(self, start: int) -> int | None:
        """Return None if that depends on bytes to come."""
        data, self._ends_at_next_tag = self._data, False
        if data.startswith(ENGINE_CORE_DEAD, start):
            return start + len(ENGINE_CORE_DEAD)
        if is_pickle(data[start : start + 3] + b"."):
            return _end_of_pickle(data, start, self._is_all)
        stop = len(data)
        if self._allowance < 0 and (following := self._next_tag(start + 1)):
            stop = following
        end, reached = _end_of_value(data, start, stop)
        if end is not None:
            inner = _NEXT_MESSAGE.search(data, start + 1, end)
            # A message that was cut off takes the next ones for its fields. Others may nest tags.
            if inner and recognition.is_broken(data[start:end]):
                self._allowance -= end - inner.start()
                self._ends_at_next_tag = True
                return inner.start()
            if end == len(data) or _starts_another(data, end):
                return end
        may_go_on = end is None and reached == len(data) and not self._is_all
        if may_go_on and reached - start <= limits.UNFRAMED_BYTES:
            return None
        following = stop if end is None and stop < len(data) else self._next_tag(end or start + 1)
        if following is None:
            return len(data) if self._is_all else None
        self._allowance -= max(0, reached - following)
        self._ends_at_next_tag = True
        return following

    def _next_tag(self, start: int) -> int | None:
        first = self._searched.stop if start in self._searched else start
        match = _NEXT_MESSAGE.search(self._data, first)
        self._searched = range(start, match.start() if match else len(self._data) - _LONGEST_TAG)
        return None if match is None else match.start()


def _has_type_byte(data: bytes, at: int) -> bool:
    return data[at : at + 1] in TYPE_BYTES and recognition.starts_like_message(data[at : at + 128])


def _starts_another(data: bytes, at: int) -> bool:
    if shapes.is_container(data, at):
        return True
    return _has_type_byte(data, at) or data.startswith(ENGINE_CORE_DEAD, at)


def _end_of_value(data: bytes, start: int, stop: int) -> tuple[int | None, int]:
    """Return where an array or a map ends, if it does before `stop`, and how far it was read."""
    if not shapes.is_container(data, start):
        return None, start
    unpacker, at, window = msgpack.Unpacker(max_buffer_size=0), start, _FIRST_WINDOW
    while at < stop:
        piece = memoryview(data)[at : min(at + window, stop)]
        at, window = at + len(piece), 4 * window
        try:
            unpacker.feed(piece)
            unpacker.skip()
        except msgpack.OutOfData:
            continue
        except (ValueError, msgpack.UnpackException):
            return None, at - 1
        end = start + int(unpacker.tell())
        return end, end
    return None, stop


def _end_of_pickle(data: bytes, start: int, is_all: bool) -> int | None:
    """A small pickle of protocol 4 or 5 gives its length. Any other takes the rest."""
    if data[start + 2 : start + 3] == b"\x95":
        end = start + 11 + int.from_bytes(data[start + 3 : start + 11], "little")
        if data[end - 1 : end] == b".":
            return end
    return len(data) if is_all else None
