"""The text of every codec error. A back end only says what it found, and where."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias, TypeVar

from ts_wire.codec.formats import Format, is_pickle, read_head, read_number
from ts_wire.codec.limits import Limits
from ts_wire.codec.plan import Kind, Node
from ts_wire.errors import DecodeError, LimitError, TruncatedError, UnknownTagError, WireError
from ts_wire.text import counted, quoted

_Error = TypeVar("_Error", bound=WireError)
_STEPS_SHOWN = 12
# Equal names score 0.5. Two that share only a last letter, like `packed` and `rid`, score 0.09.
_LEAST_LIKENESS = 0.19
_PREVIEW_BYTES = 256
_LONGEST_CAUSE = 400


@dataclass(frozen=True, slots=True)
class Key:
    """A step of a path that is a map's key, not a field's name."""

    value: Hashable


Path: TypeAlias = Sequence[str | int | Key | None]


class Fault(Exception):  # noqa: N818
    """A reason without a place. The back end that catches it knows the place."""

    def __init__(
        self, reason: str, error_type: type[DecodeError] = DecodeError, tag: str = ""
    ) -> None:
        super().__init__(reason)
        self.error_type = error_type
        self.tag = tag


def spell_path(path: Path) -> str:
    """Return a path as `Message.field[3]['key']`. None marks a level that has no step yet."""
    root, *steps = (step for step in path if step is not None)
    parts = [
        f".{step}" if isinstance(step, str) else f"[{quoted(getattr(step, 'value', step))}]"
        for step in steps
    ]
    if len(parts) > _STEPS_SHOWN:
        parts[_STEPS_SHOWN - 3 : -2] = ["..."]
    return f"{root}{''.join(parts)}"


def placed(error_type: type[_Error], path: Path, reason: str, offset: int | None = None) -> _Error:
    at = "" if offset is None else f" (byte {offset})"
    error = error_type(f"{spell_path(path)}: {reason}{at}")
    error.path = tuple(s.value if isinstance(s, Key) else s for s in path if s is not None)
    error.offset = offset
    error.__suppress_context__ = True
    return error


def placed_in_input(fault: Fault, path: Path, data: memoryview, offset: int) -> DecodeError:
    reason = str(fault)
    if offset <= 1 and is_pickle(data):
        reason = (
            "this is a pickle, which ts_wire never loads; "
            "start the engine without TOKENSPEED_USE_PICKLE_IPC"
        )
    error = placed(fault.error_type, path, reason, offset)
    if isinstance(error, UnknownTagError):
        error.tag = fault.tag
    return error


def expectation(node: Node) -> str:
    if node.enum is not None:
        return f"{node.name} (one of {', '.join(map(repr, node.choices))})"
    return node.name


def unexpected(node: Node, data: memoryview, offset: int) -> Fault:
    expected = expectation(node)
    if node.kind is Kind.TENSOR:
        expected = "tensor [dtype, shape, data]"
    return Fault(f"expected {expected}, got {describe_bytes(data, offset)}")


def describe_bytes(data: memoryview, offset: int) -> str:
    """Say in a few words which value starts at `offset`."""
    head = read_head(data, offset)
    if head is None:
        return "a value that is cut off"
    format, body, length = head
    if format is Format.INVALID:
        return "0xc1, which msgpack never uses"
    if format is Format.NIL:
        return "nil"
    if format is Format.ARRAY:
        return f"array of {counted(length, 'item')}"
    if format is Format.MAP:
        return f"map of {counted(length, 'entry', 'entries')}"
    if format is Format.EXT:
        code = int.from_bytes(data[body - 1 : body], "big", signed=True)
        return f"ext type {code} of {counted(length, 'byte')}"
    preview = bytes(data[body : body + min(length, _PREVIEW_BYTES)])
    if format is Format.STR:
        return f"str {quoted(preview.decode(errors='replace'))}"
    if format is Format.BIN:
        return f"bytes {quoted(preview)}"
    if len(preview) < length:
        return f"{format.name.lower()} that is cut off"
    return f"{format.name.lower()} {read_number(data, offset)}"


def cut_off(data: memoryview, offset: int) -> Fault:
    head = read_head(data, offset)
    reason = f"cut off: the input ends after {counted(len(data), 'byte')}"
    if head is not None and head.format in (Format.ARRAY, Format.MAP):
        reason += f", too soon for this {describe_bytes(data, offset)}"
    elif head is not None:
        missing = head.body + head.length - len(data)
        reason += f", {missing:,} short of the end of this {head.format.name.lower()}"
    return Fault(reason, TruncatedError)


def invalid_utf8(error: UnicodeDecodeError, body: int) -> Fault:
    return Fault(f"str is not valid UTF-8: {error.reason} at byte {body + error.start}")


def invalid_text(error: UnicodeEncodeError) -> Fault:
    character = quoted(error.object[error.start])
    return Fault(f"str has no UTF-8 form: lone surrogate {character} at index {error.start}")


def trailing_bytes(count: int) -> Fault:
    return Fault(f"{counted(count, 'trailing byte')} after the end of the message")


def no_tag(data: memoryview, offset: int | None) -> Fault:
    got = "an empty array" if offset is None else describe_bytes(data, offset)
    return Fault(f"expected a tag (str) as the first item, got {got}")


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the clause that names the closest of `known`, if one is close."""
    pairs = _letter_pairs(name[:_PREVIEW_BYTES])

    def likeness(candidate: str) -> float:
        others = _letter_pairs(candidate[:_PREVIEW_BYTES])
        return len(pairs & others) / (len(pairs) + len(others))

    best = max(known, key=likeness, default=None)
    is_close = best is not None and likeness(best) >= _LEAST_LIKENESS
    return f"; the nearest known one is {best!r}" if is_close else ""


# Unknown tags are everyday input, and difflib takes milliseconds over each.
@functools.lru_cache(maxsize=128)
def _letter_pairs(name: str) -> frozenset[str]:
    return frozenset(map("".join, pairwise(f" {name.lower()} ")))


def unknown_tag(node: Node, tag: str) -> Fault:
    rivals = [each.contested[tag] for each in node.declarations if tag in each.contested]
    known = [name for each in node.declarations for name in list(each.variants)]
    if rivals:
        reason = (
            f"tag {quoted(tag)} is declared in {' and '.join(sorted(rivals[0]))}; "
            "decode through the class or family that you mean"
        )
    else:
        reason = f"unknown tag {quoted(tag)}{nearest(tag, known)}"
    return Fault(reason, UnknownTagError, tag)


def raised(action: str, error: BaseException) -> Fault:
    """Word an error from a program's own code, in a bounded text."""
    # That code may have decoded in its turn, and so on. The innermost error has the reason.
    while isinstance(error, WireError) and isinstance(error.__cause__, WireError):
        error = error.__cause__
    text = f"{type(error).__name__}: {error}" if isinstance(error, WireError) else repr(error)
    if len(text) > _LONGEST_CAUSE:
        text = f"{text[: _LONGEST_CAUSE // 2]} ... {text[-_LONGEST_CAUSE // 2 :]}"
    return Fault(f"{action} raised {text}")


def changed() -> Fault:
    return Fault("its size changed while it was being encoded")


def too_deep(limits: Limits) -> Fault:
    return Fault(f"nested deeper than {limits.max_depth} levels (Limits.max_depth)", LimitError)


def too_deep_to_encode(limits: Limits) -> Fault:
    return Fault(f"contains itself, or is {too_deep(limits)}")


def out_of_stack() -> Fault:
    return Fault("nested deeper than Python's recursion limit allows here", LimitError)


def out_of_thread_stack() -> Fault:
    return Fault("nested deeper than this thread's stack allows (threading.stack_size)", LimitError)


def too_much_memory(limits: Limits) -> Fault:
    reason = f"decoding would take more than {limits.max_memory:,} bytes (Limits.max_memory)"
    return Fault(reason, LimitError)


def too_many_values(limits: Limits) -> Fault:
    return Fault(f"more than {limits.max_values:,} values (Limits.max_values)", LimitError)


def too_large(limits: Limits) -> Fault:
    return Fault(f"the payload exceeds {limits.max_bytes:,} bytes (Limits.max_bytes)", LimitError)


def too_long_for_msgpack(size: int) -> Fault:
    return Fault(f"{size:,} bytes do not fit a msgpack value, which holds less than 4 GiB")
