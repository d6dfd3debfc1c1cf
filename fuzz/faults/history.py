"""What a run writes down, and what the engines are known to answer.

Every operation has a serial number. Its tokens and replies follow from that number alone, so an
answer that strays to another operation shows. Only of swaps do the engines keep a record.
"""

import itertools
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

RANKS = 2
LABEL_PREFIX = "op-"
# The parameters of a swap, each of which has a load of its own.
BUCKETS = ("first", "second")


def label_of(serial: int) -> str:
    return f"{LABEL_PREFIX}{serial}"


def token_of(serial: int, position: int) -> int:
    return (serial * 7919 + position * 31) % 100_003


def reply_to(label: str, rank: int) -> tuple[bool, str]:
    """Return a rank's verdict and message. Each rank refuses one call in a hundred."""
    return not label.endswith(f"7{rank}"), f"{label} from rank {rank}"


@dataclass
class Attempt:
    """One call, stream or swap. Times are those of `time.monotonic`, which all hosts share.

    Attributes:
        outcome: `done`; `open` if it never ended; `aborted` by the engine; `abandoned` or
            `interrupted` by its caller; or the class name of the `WireError` that it raised. Any
            other exception is `crashed`.
        longest_wait: The most seconds that one `wait` or one row took.
        is_doomed: Its engines were out of reach when it began, and stayed so until it ended.
        length: How many tokens the stream asked for.
        statuses: What the error of a swap says that each engine holds.
    """

    serial: int
    kind: Literal["stream", "tagged call", "named call", "swap"]
    timeout: float
    started: float
    ended: float = 0.0
    outcome: str = "open"
    error: str = ""
    longest_wait: float = 0.0
    is_doomed: bool = False
    length: int = 0
    tokens: list[int] = field(default_factory=list)
    replies: list[tuple[bool, str]] = field(default_factory=list)
    success: bool = False
    statuses: list[tuple[int | str | None, str]] = field(default_factory=list)


@dataclass
class Deed:
    """An engine's process has loaded a bucket of the swap `label`, or has resumed after that."""

    label: str
    what: str
    rank: int
    pid: int


@dataclass
class Strike:
    """One fault, from its start until every caller was served again.

    Attributes:
        is_harmless: No connection and no engine was lost, so no operation has reason to fail.
        overheard: How many requests went to a stray connection.
        recovery: `unaided`, after a `restart` of the engines, or `never`.
    """

    name: str
    is_harmless: bool
    started: float
    detail: str = ""
    overheard: int = 0
    recovery: Literal["unaided", "restart", "never"] = "unaided"


class Journal:
    """Numbers the attempts, and writes each one down when it has ended."""

    def __init__(self, file: TextIO, first_serial: int = 1) -> None:
        self._file, self._lock = file, threading.Lock()
        self._open: dict[int, Attempt] = {}
        self._serials = itertools.count(first_serial)
        self.ended = 0

    def begin(self, kind: Any, timeout: float) -> Attempt:
        attempt = Attempt(next(self._serials), kind, timeout, time.monotonic())
        self._open[attempt.serial] = attempt
        return attempt

    def end(self, attempt: Attempt, outcome: str) -> None:
        attempt.ended, attempt.outcome = time.monotonic(), outcome
        with self._lock:
            self._file.write(line_of(self._open.pop(attempt.serial)))
            self.ended += 1

    def flush(self) -> None:
        with self._lock:
            self._file.flush()

    def close(self) -> None:
        with self._lock:
            self._file.writelines(map(line_of, list(self._open.values())))
            self._file.close()


def line_of(record: Attempt | Strike | Deed) -> str:
    return json.dumps(vars(record)) + "\n"


def read_attempts(folder: Path) -> Iterator[Attempt]:
    """Each frontend has written a file of its own."""
    paths = sorted(folder.glob("attempts*.jsonl"))
    return (Attempt(**fields) for path in paths for fields in _read(path))


def read_deeds(folder: Path) -> list[Deed]:
    return [Deed(**fields) for path in folder.glob("deeds.jsonl") for fields in _read(path)]


def read_strikes(folder: Path) -> list[Strike]:
    return [Strike(**fields) for fields in _read(folder / "strikes.jsonl")]


def _read(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as lines:
        # A client that was killed may have left half a line.
        yield from (json.loads(line) for line in lines if line.endswith("\n"))
