"""The bearer token, and keeping it out of every message, repr and log."""

import logging
import os
import re
from typing import final

from ts_wire.protocol.errors import MisuseError

VARIABLE = "TS_WIRE_TOKEN"


@final
class Secret(logging.Filter):
    """Holds the token, if there is one. As a log filter, it blanks the token in each record."""

    def __init__(self, given: str | None) -> None:
        token = os.environ.get(VARIABLE, "") if given is None else given
        if not isinstance(token, str) or not re.fullmatch("[ -~]*", token.strip()):
            source = VARIABLE if given is None else "token"
            raise MisuseError(f"{source} must be one line of printable ASCII text")
        # A token that was read from a file ends with a line break.
        self._token = token = token.strip()
        self._pattern = re.compile("".join(map(_spellings, token)))

    def __bool__(self) -> bool:
        return bool(self._token)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self else {}

    def hide(self, text: str) -> str:
        return self._pattern.sub("***", text) if self else text

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.hide(record.getMessage()), ()
        return True


def _spellings(character: str) -> str:
    """A server that echoes the token may escape it, and so may each repr of what it said."""
    if character.isalnum():
        return character
    return rf"(?:\\{{0,8}}{re.escape(character)}|(?i:%{ord(character):02x}))"
