"""JSON lines with `frames`, and the lines that `inspect --json` prints."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.formats.json_messages import frames_from_hex, frames_from_json
from ts_wire.capture.formats.limits import Extent
from ts_wire.capture.message import CapturedMessage, CaptureError, Sender, Socket
from ts_wire.errors import WireError
from ts_wire.text import quoted

_ENGINE_IN_NOTE = re.compile(r"\(engine\s(\d{1,5})\)$")
_FRONTENDS = ("frontend", "gateway", "client")
_TELLING_KEY = re.compile(
    r'(?:^|[{,])[ \t]{0,80}"(?:frames|_tag|_raw)"\s*:|\A\s*\[\s*"[0-9a-f]*"\s*[,\]]', re.M
)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_values(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yield each value with its line's number, or a CaptureError in the place of a broken one.

    A value may be indented over several lines, and an array of objects stands for its objects.
    """
    parts: list[str] = []
    first, extent = 0, Extent(0)
    for number, line in enumerate(lines, 1):
        if parts and line.startswith("{") and not parts[0].startswith("["):
            yield from _parsed(first, parts)
            parts = []
        if not parts and (not line.strip() or line.lstrip().startswith(("#", "//", "```"))):
            continue
        if not parts:
            first, extent = number, Extent(number)
        extent.add(line)
        parts.append(line if parts else line.lstrip())
        is_whole = len(parts) == 1 and _is_closed(parts[0].rstrip())
        if is_whole or line.startswith(("}", "]")) or not parts[0].startswith(("{", "[")):
            yield from _parsed(first, parts)
            parts = []
    if parts:
        yield from _parsed(first, parts)


def _is_closed(line: str) -> bool:
    return line.endswith("]") if line.startswith("[") else line.endswith(("}", "},"))


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise CaptureError(f"an object has the key {quoted(key)} twice")
    return found


def _parsed(first: int, parts: list[str]) -> Iterator[tuple[int, Any]]:
    text, at, decoder = "\n".join(parts), 0, json.JSONDecoder(object_pairs_hook=_object_of)
    while at < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            reason = f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            yield first + error.lineno - 1, CaptureError(reason)
            return
        except CaptureError as error:
            yield first, error
            return
        except (ValueError, RecursionError):
            yield first, CaptureError("this JSON is nested too deeply, or has a huge number")
            return
        is_many = isinstance(value, list) and value and all(type(each) is dict for each in value)
        yield from ((first, each) for each in (value if is_many else [value]))
        at = next(_BETWEEN_VALUES.finditer(text, at)).end()


def _fit(sample: Sample) -> Fit:
    return Fit.DISTINCTIVE if _TELLING_KEY.search(sample.text) else Fit.NONE


def _read(source: Source) -> Iterator[CapturedMessage]:
    coverage, catalog = source.coverage, source.catalog
    for number, value in json_values(source.lines()):
        try:
            if isinstance(value, CaptureError):
                raise value
            yield _message_of(value, catalog)
        except WireError as error:
            coverage.has_gaps = True
            coverage.findings.fault("unreadable", f"line {number}: {error}")


JSON_LINES = InputFormat("jsonl", _fit, _read)


def context_of(data: dict[str, Any], frames: list[bytes], prefix: str = "") -> CapturedMessage:
    """Return a message with the time, socket and so on that an object's keys give.

    Raises:
        CaptureError: One of them has the wrong type.
    """

    def given(key: str, *types: type) -> Any:
        value = data.get(prefix + key)
        # Tools such as pandas write whole numbers with a point in a column that has gaps.
        if type(value) is float and value.is_integer():
            value = int(value)
        is_number = type(value) in (int, float)
        if value is None or (type(value) in types and not (is_number and not _is_finite(value))):
            return value
        raise CaptureError(f"{prefix}{key} cannot be {quoted(value)}")

    socket, note = given("socket", str), data.get("note")
    if socket is not None and socket not in get_args(Socket):
        raise CaptureError(f"a socket is handshake, input, output or events, not {quoted(socket)}")
    time, engine = given("time", int, float), given("engine", int)
    if engine is None and isinstance(note, str) and (match := _ENGINE_IN_NOTE.search(note[-20:])):
        engine = int(match[1])
    sender = _sender(given("sender", str), socket)
    time = None if time is None else float(time)
    peer, address = given("peer", str), given("address", str)
    return CapturedMessage(frames, time, socket, sender, engine, peer, address=address)


def _is_finite(number: float) -> bool:
    return abs(number) < sys.maxsize


def _sender(name: str | None, socket: Socket | None) -> Sender | None:
    if socket in ("output", "events") or (name and "engine" in name.lower()):
        return "engine"
    return "frontend" if socket == "input" or (name or "").lower() in _FRONTENDS else None


def _message_of(data: Any, catalog: Catalog) -> CapturedMessage:
    if isinstance(data, list):
        return CapturedMessage(frames_from_hex(data, "a message"))
    if isinstance(data, dict) and ("_tag" in data or "_raw" in data):
        message = context_of(data, frames_from_json(data, catalog), "_")
        name = data.get("_tag")
    elif isinstance(data, dict) and "frames" in data:
        message = context_of(data, frames_from_hex(data["frames"], "frames"))
        name = data.get("type")
    else:
        raise CaptureError("expected an object with 'frames', a list of hex strings")
    message.type_name = name if isinstance(name, str) else None
    return message
