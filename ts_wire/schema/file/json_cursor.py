"""Walks JSON from outside, so that each complaint can name its place."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ts_wire.codec.faults import nearest
from ts_wire.schema import limits
from ts_wire.schema.errors import SchemaError
from ts_wire.text import encoding_of, quoted

_Value = TypeVar("_Value")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
_NOUNS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "a bool"}


class _RepeatingObject(dict[str, Any]):
    """An object in which `key` stands twice. `json` would silently keep the last."""

    key: str


@dataclass(frozen=True, slots=True)
class Cursor:
    """A JSON value, with the file that it came from and the path that leads to it."""

    value: Any
    origin: str
    path: tuple[str | int, ...] = ()

    def error(self, reason: str) -> SchemaError:
        place = "".join(map(_spelled_step, self.path)).lstrip(".")
        error = SchemaError(": ".join(filter(None, [self.origin, place, reason])))
        error.path = self.path
        error.__suppress_context__ = True
        return error

    def expect(self, kind: type[_Value]) -> _Value:
        if isinstance(self.value, _RepeatingObject):
            raise self.error(f"the key {quoted(self.value.key)} stands twice")
        if type(self.value) is not kind:
            raise self.error(f"expected {_NOUNS[kind]}, got {self.described()}")
        return self.value

    def described(self) -> str:
        if isinstance(self.value, (dict, list)):
            return "an object" if isinstance(self.value, dict) else "an array"
        return quoted(self.value) if isinstance(self.value, str) else json.dumps(self.value)

    def items(self, most: int = limits.MAX_ITEMS) -> list["Cursor"]:
        items = self.expect(list)
        self._check_count(len(items), most)
        return [self._at(index, item) for index, item in enumerate(items)]

    def entries(self, most: int = limits.MAX_ITEMS) -> dict[str, "Cursor"]:
        """Read an object whose keys are names."""
        entries = self.expect(dict)
        self._check_count(len(entries), most)
        return {self._at(key, key).name(): self._at(key, item) for key, item in entries.items()}

    def record(self, required: Collection[str], optional: Collection[str]) -> dict[str, "Cursor"]:
        """Read an object with fixed keys."""
        entries, known = self.entries(), [*required, *optional]
        for key in entries:
            if key not in known:
                raise self.error(f"unknown key {quoted(key)}{nearest(key, known)}")
        for key in required:
            if key not in entries:
                raise self.error(f"the key {key!r} is missing")
        return entries

    def name(self) -> str:
        name = self.expect(str)
        if not is_name(name):
            odd = next((f", with {each!r}" for each in name if not each.isprintable()), "")
            raise self.error(
                f"expected 1 to {limits.MAX_NAME_CHARACTERS} printable characters, "
                f"got {quoted(name)}{odd}"
            )
        return name

    def prose(self) -> str:
        text = self.expect(str)
        if not text.replace("\n", "").isprintable():
            raise self.error("expected printable text, got a control character")
        return text

    def one_of(self, known: Collection[str], noun: str) -> str:
        name = self.expect(str)
        if name not in known:
            raise self.error(f"unknown {noun} {quoted(name)}{nearest(name, known)}")
        return name

    def _at(self, step: str | int, value: Any) -> "Cursor":
        return Cursor(value, self.origin, (*self.path, step))

    def _check_count(self, count: int, most: int) -> None:
        if count > most:
            raise self.error(f"{count:,} items are more than the limit of {most:,}")


def is_name(text: str) -> bool:
    return 0 < len(text) <= limits.MAX_NAME_CHARACTERS and text.isprintable()


def parse(data: bytes | str, origin: str) -> Cursor:
    """Read JSON in UTF-8, -16 or -32, with or without a byte order mark."""
    start = Cursor(None, origin)
    if len(data) > limits.MAX_FILE_BYTES:
        raise start.error(f"larger than the limit of {limits.MAX_FILE_BYTES >> 20} MiB")
    try:
        text = data if isinstance(data, str) else data.decode(encoding_of(data))
        text = text.removeprefix("\ufeff")
        _check_depth(text)
        return Cursor(json.loads(text, object_pairs_hook=_object, parse_int=_integer), origin)
    except UnicodeDecodeError as error:
        raise start.error(f"byte {error.start}: not {error.encoding.upper()} text") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise start.error(f"{place}: not valid JSON: {error.msg}") from None


def _check_depth(text: str) -> None:
    """The parser recurses in C, where Python's recursion limit may be no protection."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        if first in "[{":
            depth += 1
        elif first in "]}":
            depth -= 1
        if depth > limits.MAX_JSON_DEPTH:
            reason = f"nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels"
            raise json.JSONDecodeError(reason, text, token.start())


def _integer(digits: str) -> int:
    # Conversion is quadratic. The first digits are as far out of msgpack's range as all of them.
    return int(digits[:48])


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            repeating = _RepeatingObject(pairs)
            repeating.key = key
            return repeating
        entries[key] = value
    return entries


def _spelled_step(step: str | int) -> str:
    is_plain = isinstance(step, str) and step.isidentifier() and is_name(step)
    return f".{step}" if is_plain else f"[{quoted(step)}]"
