"""From the system calls that strace printed, to the bytes on each socket, to messages."""

import re
from collections.abc import Iterator

from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.message import CapturedMessage

# What strace's options put before a call: the thread, the time, and numbers in brackets.
LINE_START = (
    r"(?:(?:\[pid +)?(?P<thread>\d{1,10})(?:<[^>\n]{0,64}>)?\]? )? {0,16}"
    r"(?:(?P<time>\d\d:\d\d:\d\d(?:\.\d{1,9})?|\d{1,12}\.\d{1,9}) )?"
    r"(?:\(\+ +[\d.]+\) )?(?:\[[ \w?]{1,20}\] ){0,2}"
)
_ANY_CALL = re.compile(
    rf"^{LINE_START}(?:(?:(?:send|recv)(?:to|from|msg)|readv?|writev?|epoll_p?wait)"
    r'\((?:\w*fd=)?\d+[<,]|futex\((?:uaddr=)?0x|p?poll\((?:fds=)?\[|execve\((?:\w+=)?"'
    r"|restart_syscall\(<)",
    re.MULTILINE,
)


def _fit(sample: Sample) -> Fit:
    return Fit.DISTINCTIVE if _ANY_CALL.search(sample.text) else Fit.NONE


def _read(source: Source) -> Iterator[CapturedMessage]:
    from ts_wire.capture.formats.strace.reader import read_strace

    return read_strace(source.lines(), source.coverage, source.catalog)


STRACE = InputFormat("strace", _fit, _read)
