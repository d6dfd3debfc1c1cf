"""Raw bytes: one message, or several in a row."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import msgpack

from ts_wire.capture.dialects import recognition
from ts_wire.capture.dialects.recognition import TYPE_BYTES
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.formats import is_pickle
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import ENGINE_CORE_DEAD
from ts_wire.wire import Message

_NEXT_MESSAGE = re.compile(
    rb"%b[A-Za-z]{0,60}(?:Req|Out|Reply|Snapshot)|%b|%b"
    % (recognition.TAGGED, recognition.HANDSHAKE, ENGINE_CORE_DEAD),
    re.DOTALL,
)
_ZMTP = re.compile(
    rb"\xff.{8}\x7f\x03|\x04.\x05READY|\x01\x01[\x00-\x03]%b%b|%b%b"
    % (recognition.ZMTP_FRAME, rb"[\x90-\x9f\xdc]", recognition.ZMTP_FRAME, recognition.PAYLOAD),
    re.DOTALL,
)
_FIRST_WINDOW = 1 << 10
# How far past a broken value's next sign of life we read before we call it cut off.
_LOOKAHEAD = 1 << 22


def read_raw(chunks: Iterable[bytes]) -> Iterator[CapturedMessage]:
    """Yield the messages. Bytes copied from a TCP stream may still have their ZMTP headers."""
    rest = iter(chunks)
    head = next(rest, b"")
    if recognition.starts_like_message(head) or not _ZMTP.match(head):
        yield from map(CapturedMessage, split_raw(chain([head], rest)))
        return
    from ts_wire.capture.formats.zmtp import ZmtpReader

    reader = ZmtpReader(from_start=False)
    for chunk in chain([head], rest):
        yield from map(CapturedMessage, reader.feed(chunk))
    if reader.unfinished:
        yield CapturedMessage(reader.partial_frames())


def split_raw(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield the frames of each message. A broken one reaches up to the start of the next."""
    source, data, at, is_all = iter(chunks), b"", 0, False
    while at < len(data) or not is_all:
        start = at + _has_type_byte(data, at)
        end = _end_of_message(data, start, is_all) if start < len(data) else None
        if end is not None and (is_all or end + len(ENGINE_CORE_DEAD) <= len(data)):
            yield [data[at:start], data[start:end]] if start > at else [data[at:end]]
            at = end
            continue
        # Doubling keeps the work linear, however long one message is.
        more, wanted = [data[at:]], max(1, len(data) - at)
        while wanted > 0 and not is_all:
            more.append(next(source, b""))
            wanted, is_all = wanted - len(more[-1]), not more[-1]
        data, at = b"".join(more), 0


def _has_type_byte(data: bytes, at: int) -> bool:
    return data[at : at + 1] in TYPE_BYTES and recognition.starts_like_message(data[at : at + 32])


def _end_of_message(data: bytes, start: int, is_all: bool) -> int | None:
    """Return None if that depends on bytes to come."""
    if data.startswith(ENGINE_CORE_DEAD, start):
        return start + len(ENGINE_CORE_DEAD)
    if is_pickle(data[start : start + 3] + b"."):
        return _end_of_pickle(data, start, is_all)
    end = _end_of_value(data, start) if recognition.is_container(data, start) else None
    if end is not None:
        inner = _NEXT_MESSAGE.search(data, start + 1, end)
        if inner and _is_broken(data[start:end]):
            return inner.start()
        if end == len(data) or _starts_another(data, end):
            return end
    following = _NEXT_MESSAGE.search(data, end or start + 1)
    if following is None:
        return len(data) if is_all else None
    if end is None and not is_all and len(data) - following.start() < _LOOKAHEAD:
        return None
    return following.start()


def _starts_another(data: bytes, at: int) -> bool:
    if recognition.is_container(data, at):
        return True
    return _has_type_byte(data, at) or data.startswith(ENGINE_CORE_DEAD, at)


def _end_of_value(data: bytes, start: int) -> int | None:
    unpacker, at, window = msgpack.Unpacker(max_buffer_size=0), start, _FIRST_WINDOW
    while at < len(data):
        try:
            unpacker.feed(data[at : at + window])
            at, window = at + window, 4 * window
            unpacker.skip()
        except msgpack.OutOfData:
            continue
        except (ValueError, msgpack.UnpackException):
            return None
        return start + int(unpacker.tell())
    return None


def _end_of_pickle(data: bytes, start: int, is_all: bool) -> int | None:
    """A small pickle of protocol 4 or 5 gives its length. Any other takes the rest."""
    if data[start + 2] == 0x95:
        end = start + 11 + int.from_bytes(data[start + 3 : start + 11], "little")
        if data[end - 1 : end] == b".":
            return end
    return len(data) if is_all else None


def _is_broken(payload: bytes) -> bool:
    """A message that was cut off takes the next ones for its fields. Others may nest tags."""
    try:
        Message.decode(payload)
    except DecodeError as error:
        return not isinstance(error, UnknownTagError) and not recognition.is_call(payload)
    return False
