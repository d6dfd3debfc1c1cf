"""How much the readers take in one piece. Below these, time and memory grow linearly."""

from ts_wire.capture.message import CaptureError

MEBIBYTE = 1 << 20
# A message whose size is announced: in a packet capture, a trace or a recording.
MESSAGE_BYTES = 512 * MEBIBYTE
MESSAGE_FRAMES = 1 << 20
# A line, and a message whose end shows only as it is read: bare bytes, or a value in text.
UNFRAMED_BYTES = 128 * MEBIBYTE
VALUE_LINES = 1_000_000
# In bare bytes, broken messages after these are only counted: explaining one takes long.
BROKEN_MESSAGES = 1_000
# Compressed data may expand by this factor, and by this many bytes more.
EXPANSION_FACTOR = 100
EXPANSION_BYTES = 256 * MEBIBYTE


class PastLimitError(CaptureError):
    """Reading cannot go on, since nothing says where the oversized piece ends."""


def in_mebibytes(size: int) -> str:
    return f"{size // MEBIBYTE:,} MiB"


class Extent:
    """Measures a value that is written over several lines, while its lines are gathered."""

    def __init__(self, first_line: int) -> None:
        self.first_line = first_line
        self._characters = self._lines = 0

    def add(self, line: str) -> None:
        self._characters += len(line)
        self._lines += 1
        if self._characters > UNFRAMED_BYTES or self._lines > VALUE_LINES:
            raise PastLimitError(
                f"what starts in line {self.first_line:,} is longer than the limit of "
                f"{in_mebibytes(UNFRAMED_BYTES)} or {VALUE_LINES:,} lines"
            )
