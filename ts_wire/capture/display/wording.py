"""Values, sizes and durations as short text that is safe to print."""

from collections.abc import Iterable
from enum import Enum
from itertools import islice
from typing import Any

from ts_wire.codec.formats import is_pickle
from ts_wire.codec.values import Ext
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import counted
from ts_wire.wire import Wire

_PICKLE_CODES = (1, 2)
_ITEMS_SHOWN = 8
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
    listed = ", ".join(map(str, numbers[:_ITEMS_SHOWN])) + ", ..." * (len(numbers) > _ITEMS_SHOWN)
    return f"engine{'s' * (len(numbers) > 1)} {listed}"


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
        kind = " (a pickle, not loaded)" if value.code in _PICKLE_CODES else ""
        return f"ext {value.code}{kind}: {_bytes_text(value.data, width)}"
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
