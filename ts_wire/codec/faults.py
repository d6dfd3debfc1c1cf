"""The text of every codec error. A back end only says what it found, and where."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from ts_wire.codec.formats import Format, is_pickle, read_head, read_number
from ts_wire.codec.limits import Limits
from ts_wire.codec.plan import Kind, Node
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import (
    DecodeError,
    EncodeError,
    LimitError,
    TruncatedError,
    UnknownTagError,
    WireError,
)
from ts_wire.text import counted, quoted

_Error = TypeVar("_Error", bound=WireError)
_STEPS_SHOWN = 12
# Equal names score 0.5. Two that share only a last letter, like `packed` and `rid`, score 0.09.
_LEAST_LIKENESS = 0.19
_PREVIEW_BYTES = 256
_LONGEST_CAUSE = 400
_NEVER_USED = 0xC1


@dataclass(frozen=True, slots=True)
class Key:
    """A step of a path that is a map's key, not a field's name."""

    value: Hashable


Path: TypeAlias = Sequence[str | int | Key | None]


class Fault(Exception):  # noqa: N818
    """A reason without a place. The back end that catches it knows the place.

    Attributes:
        like: The built-in error that msgspec raises for the same thing, if it raises one.
            `ValueError` stands for bytes that are no msgpack at all.
        steps: If it lies inside the value at that place, the path from there.
    """

    def __init__(
        self,
        reason: str,
        error_type: type[DecodeError] = DecodeError,
        tag: str = "",
        like: type[Exception] | None = None,
    ) -> None:
        super().__init__(reason)
        self.error_type = error_type
        self.tag = tag
        self.like = like
        self.steps: Path = ()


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


def error_class(ours: type[_Error], fault: Fault, as_msgspec: bool) -> type[_Error]:
    if not as_msgspec:
        return ours
    from ts_wire.codec.msgspec_bridge import joined_error

    arguments: Any = ours, fault.like
    joined: type[_Error] = joined_error(*arguments)
    return joined


def placed_in_value(fault: Fault, path: Path, as_msgspec: bool = False) -> EncodeError:
    return placed(error_class(EncodeError, fault, as_msgspec), [*path, *fault.steps], str(fault))


def found_by_check(fault: Fault, path: Path) -> Fault:
    """Return a reader's fault as one of the value that has just been written."""
    found = Fault(str(fault))
    found.steps = path[1:]
    return found


def placed_in_input(
    fault: Fault, path: Path, data: memoryview, offset: int, as_msgspec: bool = False
) -> DecodeError:
    reason = str(fault)
    if offset <= 1 and is_pickle(data):
        reason = (
            "this is a pickle, which ts_wire never loads; "
            "start the engine without TOKENSPEED_USE_PICKLE_IPC"
        )
    error = placed(error_class(fault.error_type, fault, as_msgspec), path, reason, offset)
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
    like = ValueError if data[offset] == _NEVER_USED else None
    return Fault(f"expected {expected}, got {describe_bytes(data, offset)}", like=like)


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
    return Fault(reason, TruncatedError, like=ValueError)


def invalid_utf8(error: UnicodeDecodeError, body: int) -> Fault:
    reason = f"str is not valid UTF-8: {error.reason} at byte {body + error.start}"
    return Fault(reason, like=ValueError)


def invalid_text(error: UnicodeEncodeError) -> Fault:
    character = quoted(error.object[error.start])
    reason = f"str has no UTF-8 form: lone surrogate {character} at index {error.start}"
    return Fault(reason, like=UnicodeEncodeError)


def out_of_range(number: int) -> Fault:
    reason = f"int {quoted(number)} is outside msgpack's range, -2**63 to 2**64 - 1"
    return Fault(reason, like=OverflowError)


def not_set() -> Fault:
    return Fault("the field is not set", like=AttributeError)


def trailing_bytes(count: int) -> Fault:
    return Fault(f"{counted(count, 'trailing byte')} after the end of the message", like=ValueError)


def no_tag(node: Node, data: memoryview, offset: int | None) -> Fault:
    """Word a tag that is of the wrong type, at `offset`, or else missing."""
    key = node.declarations[0].tag_field
    place = "as the first item" if key is None else f"under {quoted(key)}"
    got = "an empty array" if key is None else "no such key"
    if offset is not None:
        got = describe_bytes(data, offset)
    return Fault(f"expected a tag ({node.tag_format.name.lower()}) {place}, got {got}")


def second_tag(tag: object) -> Fault:
    return Fault(f"a second tag, {quoted(tag)}, contradicts the first")


def unknown_field(name: object, known: Iterable[str]) -> Fault:
    return Fault(f"unknown field {quoted(name)}{nearest(str(name), known)}")


def too_many_fields(most: int, count: int) -> Fault:
    return Fault(f"expected at most {counted(most, 'field')}, got {count:,}")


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


def unknown_tag(node: Node, tag: str | int) -> Fault:
    rivals = [each.contested[tag] for each in node.declarations if tag in each.contested]
    known = [str(name) for each in node.declarations for name in list(each.variants)]
    if rivals:
        reason = (
            f"tag {quoted(tag)} is declared in {' and '.join(sorted(rivals[0]))}; "
            "decode through the class or family that you mean"
        )
    else:
        reason = f"unknown tag {quoted(tag)}{nearest(str(tag), known)}"
    return Fault(reason, UnknownTagError, str(tag))


def raised(action: str, error: BaseException) -> Fault:
    """Word an error from a program's own code, in a bounded text."""
    # That code may have decoded in its turn, and so on. The innermost error has the reason.
    while isinstance(error, WireError) and isinstance(error.__cause__, WireError):
        error = error.__cause__
    text = f"{type(error).__name__}: {error}" if isinstance(error, WireError) else repr(error)
    if len(text) > _LONGEST_CAUSE:
        text = f"{text[: _LONGEST_CAUSE // 2]} ... {text[-_LONGEST_CAUSE // 2 :]}"
    return Fault(f"{action} raised {text}")


def refusal(action: str, error: Exception, as_msgspec: bool) -> Fault:
    """Word the error by which a program's code refuses a value, or raise one that is no refusal.

    For msgspec only a `TypeError` or a `ValueError` refuses, and its own errors pass as they are.
    """
    is_refusal = not as_msgspec or (
        isinstance(error, (TypeError, ValueError))
        and not isinstance(error, loaded_from_msgspec("DecodeError", ()))
    )
    if isinstance(error, RecursionError) or not is_refusal:
        raise error
    return raised(action, error)


def not_converted(node: Node, value: object) -> Fault:
    return Fault(f"expected {node.name}, got {type(value).__name__}: a dec_hook must convert it")


def changed() -> Fault:
    return Fault("its size changed while it was being encoded")


def too_deep(limits: Limits) -> Fault:
    reason = f"nested deeper than {limits.max_depth} levels (Limits.max_depth)"
    return Fault(reason, LimitError, like=RecursionError)


def too_deep_to_encode(limits: Limits) -> Fault:
    return Fault(f"contains itself, or is {too_deep(limits)}", like=RecursionError)


def out_of_stack() -> Fault:
    reason = "nested deeper than Python's recursion limit allows here"
    return Fault(reason, LimitError, like=RecursionError)


def out_of_thread_stack() -> Fault:
    reason = "nested deeper than this thread's stack allows (threading.stack_size)"
    return Fault(reason, LimitError, like=RecursionError)


def too_much_memory(limits: Limits) -> Fault:
    reason = f"decoding would take more than {limits.max_memory:,} bytes (Limits.max_memory)"
    return Fault(reason, LimitError)


def too_many_values(limits: Limits) -> Fault:
    return Fault(f"more than {limits.max_values:,} values (Limits.max_values)", LimitError)


def too_large(limits: Limits) -> Fault:
    return Fault(f"the payload exceeds {limits.max_bytes:,} bytes (Limits.max_bytes)", LimitError)


def too_long_for_msgpack(size: int) -> Fault:
    return Fault(f"{size:,} bytes do not fit a msgpack value, which holds less than 4 GiB")
