"""Finds the files that one capture was rotated into, as by `tcpdump -C` or `-G`, and joins them."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.binary import read_some
from ts_wire.capture.formats.compression import expanded
from ts_wire.capture.formats.limits import Budget
from ts_wire.capture.formats.pcap.packet_files import Packet, read_packets
from ts_wire.capture.formats.pcap.segments import SYN, segment_reader
from ts_wire.capture.formats.pcap.tcp import SEQ_MASK
from ts_wire.capture.message import CaptureError

_PACKETS_COMPARED = 2000
# Packets from several processors are written slightly out of order.
_OVERLAP_SECONDS = 0.001
# The longest pause between two files that only their names connect, and between two that a
# connection does, although a file between them is missing.
_PAUSE_SECONDS, _GAP_SECONDS = 1, 600


class _Part(NamedTuple):
    """A file. For each flow, the sequence number that it `begins` at, and that it `ends` at."""

    start: float
    end: float
    path: str
    begins: dict[bytes, int]
    ends: dict[bytes, int]


def rotations(paths: Sequence[str]) -> list[list[str]]:
    """Return each run of two or more files that continue one another, in order of time."""
    parts = sorted(filter(None, map(_part_of, dict.fromkeys(paths))), key=lambda part: part[:3])
    runs: list[list[_Part]] = []
    for part in parts:
        run = next((run for run in reversed(runs) if _continues(run[-1], part)), None)
        if run is None:
            runs.append([part])
        else:
            # A connection may be silent for a whole file.
            run.append(part._replace(ends=run[-1].ends | part.ends))
    return [[part.path for part in run] for run in runs if len(run) > 1]


class JoinedFiles(io.RawIOBase):
    """The contents of several files, one after another. The packet readers take that as one."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = deque(paths)
        self._budget = Budget()
        self._file: BinaryIO | None = None
        self._content: BinaryIO = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (data := read_some(self._content, len(buffer))) and self._paths:
            self._close_file()
            self._file = open(self._paths.popleft(), "rb")  # noqa: SIM115
            self._content = expanded(self._file, Coverage(), self._budget)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._close_file()
        super().close()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()


def _continues(earlier: _Part, later: _Part) -> bool:
    pause = later.start - earlier.end
    if pause < -_OVERLAP_SECONDS or earlier.start == later.start:
        return False
    shared = earlier.ends.keys() & later.begins.keys()
    if any(earlier.ends[key] == later.begins[key] for key in shared):
        return True
    is_namesake = _without_numbers(earlier.path) == _without_numbers(later.path)
    return is_namesake and pause <= (_GAP_SECONDS if shared else _PAUSE_SECONDS)


def _without_numbers(path: str) -> str:
    directory, name = os.path.split(path)
    return os.path.join(directory, re.sub(r"\d+|\.(?:gz|xz|bz2|zst)$", "", name))


def _part_of(path: str) -> _Part | None:
    """Return None for anything but a regular file of packets, which can be read twice."""
    if not os.path.isfile(path):
        return None
    coverage = Coverage()
    try:
        with open(path, "rb") as file:
            packets = read_packets(expanded(file, coverage, Budget()), coverage)
            head = list(islice(packets, _PACKETS_COMPARED))
            tail = deque(head, _PACKETS_COMPARED)
            begins = _numbers(reversed(head), at_end=False)
            del head[1:]
            tail.extend(packets)
    except (CaptureError, OSError):
        return None
    start, end = (head[0][0], tail[-1][0]) if head else (None, None)
    if start is None or end is None:
        return None
    if coverage.findings.listed():
        # Nothing can be read after a file that is damaged or cut off.
        end = float("inf")
    return _Part(start, end, path, begins, _numbers(tail, at_end=True))


def _numbers(packets: Iterable[Packet], at_end: bool) -> dict[bytes, int]:
    """Return, for each flow, where the last of these segments starts or ends."""
    numbers = {}
    for _, link, *packet in packets:
        read = segment_reader(link)
        segment = read(*packet) if read else None  # type: ignore[arg-type]
        if segment is None:
            continue
        key, seq, _, flags, payload, cut = segment
        if at_end:
            numbers[key] = (seq + (1 if flags & SYN else len(payload) + cut)) & SEQ_MASK
        elif flags & SYN:
            numbers.pop(key, None)
        else:
            numbers[key] = seq
    return numbers
