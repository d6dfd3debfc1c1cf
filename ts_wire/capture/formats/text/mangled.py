"""Messages that went through a text decoder on their way into a paste, such as a lossy log call."""

import re

from ts_wire.capture.coverage import Coverage

# An array's first byte is no UTF-8, so a decoder replaces it with U+FFFD. One that takes it for
# Latin-1 gives a control character or a letter, which is then saved as two bytes.
_REPLACED = re.compile(rb"[\x00-\x03]?\xef\xbf\xbd")
_WIDENED = re.compile(rb"[\x00-\x03]?(?:\xc2[\x81-\x9f]|\xc3[\x9c\x9e]\x00)[\xc2\xc3\x00-\x7f]")
_LOST = r"(?:\ufffd|\\u[fF]{3}[dD]|\\udc[89a-f][0-9a-f])"
_CONTROL = r"(?:[\x00-\x7f]|\\x[0-7][0-9a-f]|\\u00[0-7][0-9a-f])"
# The same as text: the headers of an array and of its tag are lost, and the class name is there.
MANGLED_TEXT = re.compile(rf"{_LOST}{_CONTROL}{{0,2}}{_LOST}{_CONTROL}?[A-Z][a-z]+[A-Z][a-z]")


def is_mangled(data: bytes) -> bool:
    return bool(_REPLACED.match(data) or _WIDENED.match(data))


def is_reported_as_mangled(data: bytes, coverage: Coverage, place: str = "") -> bool:
    if _REPLACED.match(data):
        report_lost_bytes(coverage, place)
    elif _WIDENED.match(data):
        coverage.findings.fault(
            "lossy-paste",
            f"{place}these bytes went through a text decoder, which took them for Latin-1 and "
            "saved them as UTF-8; log them as hex instead",
        )
    return is_mangled(data)


def report_lost_bytes(coverage: Coverage, place: str) -> None:
    coverage.findings.fault(
        "lossy-paste",
        f"{place}these bytes went through a text decoder, which replaced those that are no UTF-8 "
        "with U+FFFD, so they are lost; log them as hex instead",
    )
