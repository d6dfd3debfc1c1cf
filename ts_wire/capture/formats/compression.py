"""Opens compressed input, and refuses what expands beyond all reason.

Captures shrink by a factor of 5 to 30. Output beyond what the limit's factor allows is held back
until more input has justified it, or the input has ended. So a bomb is refused before any of it
has been parsed, which would take far longer than expanding it.
"""

import importlib
import io
import sys
from collections import deque
from typing import BinaryIO, NamedTuple, cast

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats import limits
from ts_wire.capture.formats.binary import CHUNK, read_some, read_up_to, rewound
from ts_wire.capture.message import CaptureError


class _Compression(NamedTuple):
    """`module` has an `open` that takes a file. `command` expands it in a shell."""

    name: str
    signatures: tuple[bytes, ...]
    module: str | None
    command: str


_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_COMPRESSIONS = (
    _Compression("gzip", (b"\x1f\x8b\x08",), "gzip", "gzip -dc"),
    _Compression("xz", (b"\xfd7zXZ\0",), "lzma", "xz -dc"),
    _Compression("lzma", (b"\x5d\0\0",), "lzma", "xz -dc"),
    _Compression("bzip2", tuple(b"BZh%d1AY&SY" % n for n in range(1, 10)), "bz2", "bzip2 -dc"),
    _Compression("zstd", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), _ZSTD, "zstd -dc"),
    _Compression("lz4", (b"\x04\x22\x4d\x18", b"\x02\x21\x4c\x18"), None, "lz4 -dc"),
    _Compression("zip", (b"PK\x03\x04",), None, "unzip -p"),
    _Compression("7z", (b"7z\xbc\xaf\x27\x1c",), None, "7z e -so"),
    _Compression("compress", (b"\x1f\x9d",), None, "uncompress -c"),
)
_LONGEST_SIGNATURE = 10


def expanded(stream: BinaryIO, coverage: Coverage, budget: limits.Budget) -> BinaryIO:
    """Return the stream's content, which is its own bytes unless they are compressed.

    Raises:
        CaptureError: This installation cannot expand it. Reading raises `PastLimitError`.
    """
    stream = cast(BinaryIO, _Counter(stream, budget))
    head = read_up_to(stream, _LONGEST_SIGNATURE)
    kind = next((each for each in _COMPRESSIONS if head.startswith(each.signatures)), None)
    if kind is None:
        return rewound(head, stream)
    try:
        module = importlib.import_module(kind.module) if kind.module else None
    except ImportError:
        module = None
    if module is None:
        remedy = f"{kind.command} FILE | ts-wire inspect"
        raise CaptureError(f"this is compressed with {kind.name}; expand it first: {remedy}")
    # zstd refuses by default what `--long` has packed. Its window fills only as the data expands.
    is_zstd = kind.module == _ZSTD
    options = {"options": {module.DecompressionParameter.window_log_max: 31}} if is_zstd else {}
    file = module.open(rewound(head, stream), **options)
    return cast(BinaryIO, _Expansion(kind.name, file, budget, coverage))


class _Counter:
    """Tells the budget how much has been read. A read may return less than was asked for."""

    def __init__(self, stream: BinaryIO, budget: limits.Budget) -> None:
        self._stream, self._budget = stream, budget

    def read(self, size: int) -> bytes:
        data = read_some(self._stream, size)
        self._budget.stored += len(data)
        return data


class _Expansion:
    """A stream that ends early, with a finding, where the compressed data is damaged."""

    def __init__(
        self, name: str, file: BinaryIO, budget: limits.Budget, coverage: Coverage
    ) -> None:
        self._name, self._file, self._budget, self._coverage = name, file, budget, coverage
        self._held: deque[bytes] = deque()
        self._current = io.BytesIO()
        self._has_ended = False

    def read(self, size: int) -> bytes:
        while not (data := self._current.read(size)):
            if not self._held:
                self._expand()
            if not self._held:
                break
            self._current = io.BytesIO(self._held.popleft())
        return data

    def _expand(self) -> None:
        while not self._has_ended:
            try:
                chunk = read_some(self._file, CHUNK)
            # Each library has errors of its own for damage, and no common base for them.
            except Exception as error:
                reason = str(error) or type(error).__name__
                self._coverage.findings.fault(
                    "unreadable", f"the {self._name} data cannot be expanded whole: {reason}"
                )
                chunk = b""
            self._has_ended = not chunk
            if chunk:
                self._held.append(chunk)
            self._budget.spend(f"the {self._name} data expands", chunk)
            if not self._budget.is_in_debt:
                return
