"""Text in and out: the encoding of a user's file, and wording that is safe to print."""

import json

_MOST_CHARACTERS = 60


def encoding_of(head: bytes) -> str:
    """Return the encoding of the text that starts with these bytes: UTF-8, UTF-16 or UTF-32.

    Four bytes are enough. Decoding with the result drops a byte order mark.
    """
    return json.detect_encoding(head)


def quoted(value: object) -> str:
    """Return a bounded repr of a scalar, or of a tuple of them. Control characters are escaped."""
    if type(value) is str and len(value) <= _MOST_CHARACTERS:
        return repr(value)
    if isinstance(value, (str, bytes)):
        return repr(value[:_MOST_CHARACTERS]) + ("..." if len(value) > _MOST_CHARACTERS else "")
    if isinstance(value, int) and value.bit_length() > 128:
        return f"<{value.bit_length()} bits>"
    if value is None or isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, tuple):
        items = ["(...)" if isinstance(item, tuple) else quoted(item) for item in value[:4]]
        return f"({', '.join(items)}{', ...' if len(value) > 4 else ''})"
    return f"<{type(value).__name__}>"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return "1 item" or "2 items"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
