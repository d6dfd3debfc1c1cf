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
# An input may expand to this many times its stored size, and this many bytes more.
EXPANSION_FACTOR = 100
EXPANSION_BYTES = 256 * MEBIBYTE
# Most of those must be zeros, as in a blank tensor: anything else takes far longer to parse.
EXPANSION_BYTES_BUT_ZEROS = 8 * MEBIBYTE
# Zeros count as such in runs of this length, as bytes or in hex.
ZERO_RUN = 256
# A line takes as long to read as many bytes do.
BYTES_FOR_A_LINE = 32


class PastLimitError(CaptureError):
    """Reading cannot go on, since nothing says where the oversized piece ends."""


def in_mebibytes(size: int) -> str:
    return f"{size // MEBIBYTE:,} MiB"


class Budget:
    """What one input may still expand to, by compression and by the `*` rows of dumps together.

    Attributes:
        stored: How many bytes have been read of the input as it is stored.
    """

    def __init__(self) -> None:
        self.stored = self._size = self._effort = 0

    @property
    def is_in_debt(self) -> bool:
        """More has been spent than the stored bytes alone allow."""
        return max(self._size, self._effort) > EXPANSION_FACTOR * self.stored

    def spend(self, what: str, data: bytes) -> None:
        """Count bytes that the input expands to. `what` names them for the error.

        Raises:
            PastLimitError: They are too many.
        """
        zeros = ZERO_RUN * (data.count(bytes(ZERO_RUN)) + data.count(b"0" * ZERO_RUN))
        lines = data.count(b"\n") or data.count(b"\r")
        self._size += len(data)
        self._effort += len(data) - zeros + (BYTES_FOR_A_LINE - 1) * lines
        allowed = EXPANSION_FACTOR * self.stored
        if (
            self._size > allowed + EXPANSION_BYTES
            or self._effort > allowed + EXPANSION_BYTES_BUT_ZEROS
        ):
            raise PastLimitError(
                f"{what} past the limit of {EXPANSION_FACTOR} times the input's stored size and "
                f"{in_mebibytes(EXPANSION_BYTES_BUT_ZEROS)}, or {in_mebibytes(EXPANSION_BYTES)} "
                "of zeros"
            )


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
