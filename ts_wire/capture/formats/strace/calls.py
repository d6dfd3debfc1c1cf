"""The reads and writes on sockets in strace's output, with whatever options it ran.

A line is `THREAD TIME NAME(DESCRIPTOR<SOCKET>, "BYTES", ...) = RESULT`, where the thread, the time
and the socket each need an option, and `-N` puts `NAME=` before each argument. When threads
overlap, a call is split over two lines: one that ends in `<unfinished ...>`, and one that starts
with `<... NAME resumed>`.
"""

import binascii
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ts_wire.capture.formats.strace import LINE_START

SENDS = ("sendto", "sendmsg", "send", "write", "writev")
RECEIVES = ("recvfrom", "recvmsg", "recv", "read", "readv")
_CALL = re.compile(LINE_START + r"(?:(?P<name>\w+)\((?:\w+=)?|<\.\.\. (?P<resumed>\w+) resumed>)")
_DESCRIPTOR = re.compile(r"\d{1,10}(?:<.{1,1000}?>(?=, ))?")
_RESULT = re.compile(r"\)\s+= (?:(\d{1,12})|-1 (\w+)|\?)")
_UNFINISHED = " <unfinished ...>"
_VECTORS = ("v", "msg")
_HANG_UPS = ("ECONNRESET", "EPIPE", "ETIMEDOUT")
_BAD_ESCAPE = re.compile(r'\\(?![0-3x"tnvfr]|[4-7](?![0-7]{2}))')
_MOST_OVERTAKING = 1000
_DAY = 86_400


class SystemCall(NamedTuple):
    """One call that moved bytes, or that found the other end gone.

    Attributes:
        descriptor: Its number, with the description that `-y` or `-yy` adds.
        size: How many bytes it moved. 0 if the other end has hung up, None if the line is damaged.
        data: Those of them that strace printed.
    """

    time: float | None
    name: str
    descriptor: str
    size: int | None
    data: bytes = b""


@dataclass(slots=True)
class _Text:
    time: float | None
    name: str
    arguments: str
    is_whole: bool


def read_calls(lines: Iterable[str]) -> Iterator[SystemCall]:
    """Yield the calls in the order in which their bytes moved.

    A write takes effect when it starts, and a read when it ends. So calls wait behind an unfinished
    write, or a reply could come before its request.
    """
    clock, unfinished, queue = _Clock(), dict[str, _Text](), deque[_Text]()
    for line in lines:
        match = _CALL.match(line)
        if match is None:
            continue
        time, thread = clock.read(match["time"]), match["thread"] or ""
        rest = line[match.end() :].rstrip()
        if match["resumed"]:
            text = unfinished.pop(thread, None)
            if text is not None and text.name == match["resumed"]:
                if text.name in RECEIVES:
                    queue.append(_Text(time, text.name, text.arguments + rest, True))
                else:
                    text.arguments, text.is_whole = text.arguments + rest, True
                    if not any(each is text for each in queue):
                        queue.append(text)
        elif match["name"] in SENDS or match["name"] in RECEIVES:
            is_whole = not rest.endswith(_UNFINISHED)
            text = _Text(time, match["name"], rest.removesuffix(_UNFINISHED), is_whole)
            if not is_whole:
                unfinished[thread] = text
            if is_whole or text.name in SENDS:
                queue.append(text)
        while queue and (queue[0].is_whole or len(queue) > _MOST_OVERTAKING):
            if (call := _call_of(queue.popleft())) is not None:
                yield call
    yield from filter(None, map(_call_of, queue))


def unescaped(text: str) -> bytes:
    """Return the bytes of a string that strace printed.

    Raises:
        ValueError: strace cannot have printed it.
    """
    if _is_all_hex(text):
        # Slices find the digits faster than any search.
        digits = bytearray(len(text) // 2)
        digits[::2], digits[1::2] = text[2::4].encode("ascii"), text[3::4].encode("ascii")
        return binascii.a2b_hex(digits)
    text = text.replace("\\\\", "\\134")
    if _BAD_ESCAPE.search(text):
        raise ValueError("an unknown escape")
    return text.encode("ascii").decode("unicode_escape").encode("latin-1")


def _is_all_hex(text: str) -> bool:
    """With -xx, every byte is four characters."""
    count = len(text) // 4
    return text[::4] == "\\" * count and text[1::4] == "x" * count


def _call_of(text: _Text) -> SystemCall | None:
    arguments, descriptor = text.arguments, _DESCRIPTOR.match(text.arguments)
    if descriptor is None or not text.is_whole or arguments.endswith("<detached ...>"):
        return None
    call = SystemCall(text.time, text.name, descriptor[0], None)
    after_strings = max(descriptor.end(), arguments.rfind('"'))
    result = _RESULT.search(arguments, after_strings)
    if result is None:
        return call
    if result[2] in _HANG_UPS or (result[1] == "0" and text.name in RECEIVES):
        return call._replace(size=0)
    if result[1] in (None, "0") or "MSG_PEEK" in arguments[after_strings:]:
        return None
    size = int(result[1])
    try:
        data = _printed_bytes(text.name, arguments[descriptor.end() : after_strings + 4], size)
    except ValueError:
        return call
    return SystemCall(text.time, text.name, descriptor[0], size, data)


def _printed_bytes(name: str, arguments: str, size: int) -> bytes:
    """Join the call's buffers, up to the first that was cut short: `"..."...`."""
    # A write prints all that it was offered, which may be far more than it moved.
    start = arguments.find('"') + 1
    moved = arguments[start : start + 4 * size]
    if len(moved) == 4 * size and _is_all_hex(moved) and not name.endswith(_VECTORS):
        return unescaped(moved)
    if '\\"' in arguments:
        arguments = arguments.replace("\\\\", "\\134").replace('\\"', "\\042")
    pieces, buffers = arguments.split('"'), []
    has_many = name.endswith(_VECTORS)
    for before, string, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
        if has_many and not before.endswith("iov_base="):
            continue
        buffers.append(unescaped(string))
        if not has_many or after.startswith("..."):
            break
    return b"".join(buffers)[:size]


class _Clock:
    """Reads the times of `-ttt` (Unix time), `-t` and `-tt` (time of day) and `-r` (a step)."""

    def __init__(self) -> None:
        self._last = 0.0

    def read(self, text: str | None) -> float | None:
        if text is None:
            return None
        if ":" in text:
            hours, minutes, seconds = map(float, text.split(":"))
            time = 3600 * hours + 60 * minutes + seconds
            self._last = time + _DAY * max(0, round((self._last - time) / _DAY))
        elif (time := float(text)) < 365 * _DAY:
            self._last += time
        else:
            self._last = time
        return self._last
