"""A file that a command makes from a capture."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import BinaryIO

from ts_wire.capture.formats.recording import open_private
from ts_wire.cli.inputs import Input
from ts_wire.cli.status import UsageError
from ts_wire.wording import printable


@contextlib.contextmanager
def replacing(path: str, source: Input) -> Iterator[BinaryIO]:
    """Yield a file that only its owner can read, and that takes `path` once it is whole.

    So a command that fails or is interrupted leaves what was there.
    """
    exists = os.path.exists(path)
    if exists and source.path is not None and os.path.samefile(source.path, path):
        raise UsageError(f"{printable(path)} is the input: name another file to write")
    # A pattern such as *.pcap, with the output forgotten, would end in one.
    if exists and ".pcap" in os.path.basename(path) and not path.endswith((".html", ".json")):
        raise UsageError(f"{printable(path)} is a packet capture: name another file to write")
    if path in ("", "-"):
        raise UsageError(f"name a file to write, not {path!r}")
    if exists and not os.path.isfile(path):  # a pipe or a device, which must stay one
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    unfinished = f"{target}.{secrets.token_hex(4)}.part"
    try:
        private = open_private(unfinished, is_new=True)
    except OSError as error:
        raise UsageError(f"cannot write {printable(path)}: {error.strerror}") from None
    try:
        with private:
            yield private
        os.replace(unfinished, target)
    except BaseException:
        os.unlink(unfinished)
        raise
