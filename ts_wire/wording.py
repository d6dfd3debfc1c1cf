"""Values, sizes and durations as short text that is safe to print."""

import re
import struct
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import islice
from typing import Any

from ts_wire.codec.formats import is_pickle
from ts_wire.codec.values import Ext
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import counted
from ts_wire.wire import Wire

# SGLang's ext type 1: a note with an array's type code, and then its bytes.
_ARRAY_NOTE = re.compile(rb"\0\0\0\x02\xa1([ilq])")
RID_WIDTH = 28
_ITEMS_SHOWN = 8
_RIDS_SHOWN = 3
_BYTES_SHOWN = 24


def printable(text: str) -> str:
    """Return `text` with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def clipped(text: str, width: int) -> str:
    """Return `text` with its middle left out if it is too long: ids differ at both ends."""
    if len(text) <= width:
        return text
    tail = (width - 3) // 3
    return f"{text[: width - 3 - tail]}...{text[-tail:]}"


def size_text(size: float) -> str:
    if size < 1000:
        return counted(int(size), "byte")
    for unit in "kB", "MB", "GB", "TB":
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size:.3g} TB"


def duration_text(seconds: float) -> str:
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if abs(seconds) >= 0.001 else 3}f} ms"


def engines_text(engines: Iterable[int]) -> str:
    numbers = sorted(engines)
    return f"{'engine' if len(numbers) == 1 else 'engines'} {_some_of(list(map(str, numbers)))}"


def requests_text(rids: Sequence[str]) -> str:
    if len(rids) < 2:
        return f"request {value_text(rids[0])}" if rids else ""
    named = [value_text(rid) for rid in rids[: _RIDS_SHOWN + 1]]
    return f"{len(rids):,} requests ({_some_of(named, _RIDS_SHOWN)})"


def _some_of(texts: list[str], most: int = _ITEMS_SHOWN) -> str:
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "..."])


def call_text(call: Any, arguments: str = "") -> str:
    """Return a call by name as `id=7 method(arguments)`."""
    given = getattr(call, "args", None)
    shown = arguments or value_text(given if isinstance(given, list) else [], 44)[1:-1]
    method = value_text(str(getattr(call, "method", "")))[1:-1]
    return f"id={value_text(getattr(call, 'call_id', None))} {method}({shown})"


def array_in(value: object) -> list[int] | None:
    """Return the integers of an ext value, if it holds an array as SGLang sends token ids."""
    note = _ARRAY_NOTE.match(value.data) if isinstance(value, Ext) and value.code == 1 else None
    if note is None:
        return None
    code = "<i" if note[1] == b"i" else "<q"
    data = note.string[note.end() :]
    is_whole = len(data) % struct.calcsize(code) == 0
    return [number for (number,) in struct.iter_unpack(code, data)] if is_whole else None


def value_text(value: Any, width: int | None = 80) -> str:
    """Return a value on one line of roughly `width` characters, or whole if that is None."""
    if isinstance(value, Enum):
        return f"{printable(value.name)} ({value.value!r})"
    if value is None or isinstance(value, bool):
        return {None: "nil", True: "true", False: "false"}[value]
    if isinstance(value, str):
        return repr(value if width is None else clipped(value, max(width, 24)))
    if isinstance(value, bytes):
        return _bytes_text(value, width)
    if isinstance(value, Ext):
        ids = array_in(value)
        held = _bytes_text(value.data, width) if ids is None else _items_text(ids, width)
        return f"ext {value.code}: {held}"
    if isinstance(value, TensorHandle):
        return f"tensor {value.dtype} {list(value.shape)}, {size_text(value.nbytes)}"
    if isinstance(value, Wire):
        return f"{value.tag()}(...)"
    if isinstance(value, (list, tuple, dict)):
        return _items_text(value, width)
    return repr(int(value) if isinstance(value, int) else value)


def _bytes_text(data: bytes, width: int | None) -> str:
    size = counted(len(data), "byte") + (" of a pickle, not loaded" if is_pickle(data) else "")
    if width is None or len(data) <= _BYTES_SHOWN:
        return f"<{size}> {data.hex()}".rstrip()
    return f"<{size}> {data[:_BYTES_SHOWN].hex()}..."


def _items_text(items: list[Any] | tuple[Any, ...] | dict[Any, Any], width: int | None) -> str:
    parts: list[str] = []
    for item in islice(items, None if width is None else _ITEMS_SHOWN):
        if width is not None and width <= 0:
            break
        inner = None if width is None else width - 2
        part = value_text(item, inner)
        if isinstance(items, dict):
            part += f": {value_text(items[item], inner)}"
        parts.append(part)
        if width is not None:
            width -= len(part) + 2
    if len(parts) < len(items):
        parts.append(f"... {counted(len(items), 'item')} in all")
    return ("{%s}" if isinstance(items, dict) else "[%s]") % ", ".join(parts)
