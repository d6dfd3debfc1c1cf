"""Redacts one payload's msgpack values, walking them beside the plan of their class.

It works on the values as they were sent, and not on a decoded message. So a short array stays
short, a newer peer's field stays in its place, and a value of the wrong type is still of the wrong
type: what the inspector finds in a message's shape, it finds again.

A message may be of another version than its class, so a prompt may stand in any field's place. So
numbers stay only in a message that decodes, and a list of them only where the class declares one.
"""

import math
import re
import struct
from collections.abc import Sequence
from typing import Any

from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.redaction.policy import treatment_of
from ts_wire.capture.redaction.pseudonyms import Pseudonyms
from ts_wire.codec import plan
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import Format, is_pickle
from ts_wire.codec.plan import Kind, Node
from ts_wire.codec.structs import default_of
from ts_wire.codec.values import Ext
from ts_wire.errors import WireError
from ts_wire.rules.requests import LARGEST_VOCABULARY
from ts_wire.tensor.handle import TensorHandle

BLANK_TEXT = "redacted"
_FORMATS = {str: Format.STR, int: Format.INT, list: Format.ARRAY, dict: Format.MAP}
_VERSION = re.compile(r"(tokenspeed-|v)?[0-9]{1,6}(\.[0-9]{1,3}){0,2}")
# The inspector pairs unknown operations, and tells their direction, by how their tags end.
_TAG_ENDING = re.compile(r"([A-Z]\w{0,200}?)(ReqInput|ReqOutput|Req|Request|Input|Output|Out|)")
# The inspector's advice about a pickle depends on whose it is.
_PICKLE_OWNERS = (b"sglang", b"tokenspeed")
_LARGEST_ARGUMENT = 600
_COUNTS = (Treatment.NUMBER, Treatment.VERSION)
_TOKENS = (Treatment.PROMPT_TOKEN, Treatment.STOP_TOKEN, Treatment.OUTPUT_TOKEN)


def blank_bytes(data: bytes) -> bytes:
    """Return as many zeros. A pickle keeps the marks by which it is told, and cannot be loaded."""
    if not is_pickle(data):
        return bytes(len(data))
    owner = next((name for name in _PICKLE_OWNERS if name in data[:256]), b"")
    return (data[:2] + b"\0" + owner).ljust(len(data) - 1, b"\0") + b"."


def _only_nans(data: bytes) -> bytes:
    """Zero the float32 values, but for those that are NaN."""
    count = len(data) // 4
    values = [math.nan if math.isnan(x) else 0.0 for x in struct.unpack_from(f"<{count}f", data)]
    return struct.pack(f"<{count}f", *values).ljust(len(data), b"\0")


def _is_tensor(dtype: str, shape: list[Any], size: int) -> bool:
    try:
        TensorHandle(dtype=dtype, shape=tuple(shape), data=bytes(size))
    except (TypeError, ValueError, WireError):
        return False
    return True


class ValueRedactor:
    """Redacts the payloads of one capture, in order."""

    def __init__(self, pseudonyms: Pseudonyms, public_words: frozenset[str]) -> None:
        self._pseudonyms, self._public_words = pseudonyms, public_words
        self._logprob_frames: set[int] = set()
        self._frame_sizes: list[int] = []
        self._fits = True

    def payload(
        self, value: Any, node: Node, treatment: Treatment, frames: Sequence[bytes], fits: bool
    ) -> tuple[Any, list[bytes]]:
        """Return a payload's redacted value, and its tensor frames, which follow it.

        Args:
            fits: The payload decodes by `node`.
        """
        self._logprob_frames, self._fits = set(), fits
        # By their index, with a place for the payload and one for a frame that is not there.
        self._frame_sizes = [0, *map(len, frames), 0]
        redacted = self._value(value, node, treatment)
        return redacted, [
            _only_nans(frame) if index in self._logprob_frames else bytes(len(frame))
            for index, frame in enumerate(frames, 1)
        ]

    def tag(self, tag: str, node: Node) -> str:
        if node.find_variant(tag) is not None:
            return tag
        parts = _TAG_ENDING.fullmatch(tag)
        if parts is None:
            return self._pseudonyms.name(tag)
        return f"UnknownX{self._pseudonyms.digest(parts[1])}{parts[2]}"

    def _value(self, value: Any, node: Node, treatment: Treatment) -> Any:
        if value is None or isinstance(value, bool):
            return value
        node = node.by_format.get(_FORMATS.get(type(value), Format.INVALID), plan.ANY)
        if node.kind is Kind.CHOICE:
            return value if value in node.choices else self._wrong_choice(value)
        if node.kind is Kind.TENSOR:
            return self._tensor(value, keeps_nans=treatment is Treatment.NUMBER)
        if node.kind is Kind.STRUCT:
            return self._struct(value, struct_of(node.declarations[0]))
        if node.kind is Kind.TAGGED and isinstance(value, dict):
            return self._tagged_map(value, node, treatment)
        if node.kind is Kind.TAGGED and value and isinstance(value[0], str):
            variant = node.find_variant(value[0])
            if variant is None:
                return [self.tag(value[0], node), *map(self._blank, value[1:])]
            return [value[0], *self._struct(value[1:], struct_of(variant))]
        if isinstance(value, list):
            return self._list(value, node, treatment)
        if isinstance(value, dict):
            return self._map(value, node, treatment)
        return self._scalar(value, treatment)

    def _blank(self, value: Any) -> Any:
        return self._value(value, plan.ANY, Treatment.BLANK)

    def _wrong_choice(self, value: int | str) -> int | str:
        return self._name(value) if isinstance(value, str) else -1

    def _struct(self, value: Any, layout: plan.Struct) -> Any:
        if isinstance(value, list):
            known = map(self._field, value, layout.fields)
            return [*known, *map(self._blank, value[len(layout.fields) :])]
        redacted = {}
        for key, item in value.items():
            position = layout.positions.get(key) if isinstance(key, str) else None
            if position is None:
                redacted[self._name(str(key))] = self._blank(item)
            else:
                redacted[key] = self._field(item, layout.fields[position])
        return redacted

    def _tagged_map(self, value: dict[Any, Any], node: Node, treatment: Treatment) -> Any:
        key = node.declarations[0].tag_field
        if not isinstance(tag := value.get(key), str):
            return self._map(value, node, treatment)
        others = {name: item for name, item in value.items() if name != key}
        if (variant := node.find_variant(tag)) is None:
            return {key: self.tag(tag, node), **self._blank(others)}
        return {key: tag, **self._struct(others, struct_of(variant))}

    def _field(self, value: Any, field: plan.Field) -> Any:
        if (
            isinstance(value, (int, float, str))
            and not field.required
            and value == default_of(field)
        ):
            return value
        return self._value(value, field.node, treatment_of(field.name))

    def _list(self, items: list[Any], node: Node, treatment: Treatment) -> list[Any]:
        if treatment in _COUNTS and node is plan.ANY_LIST:
            treatment = Treatment.NAME if treatment is Treatment.VERSION else Treatment.BLANK
        if node.kind is Kind.TUPLE:
            nodes = [*node.items, *[plan.ANY] * len(items)]
            return [self._value(*each, treatment) for each in zip(items, nodes, strict=False)]
        item_node = node.items[0] if node.kind in (Kind.LIST, Kind.VAR_TUPLE) else plan.ANY
        # Prompts are most of a capture's values, so they take a shorter way.
        is_prompt = treatment is Treatment.PROMPT_TOKEN and set(map(type, items)) == {int}
        if is_prompt and min(items) >= 0 and max(items) < LARGEST_VOCABULARY:
            return [0] * len(items)
        numbers = sum(type(item) in (int, float) for item in items)
        return [self._value(item, item_node, _of_item(item, treatment, numbers)) for item in items]

    def _map(self, value: dict[Any, Any], node: Node, treatment: Treatment) -> Any:
        key_node, item_node = node.items if node.kind is Kind.DICT else (plan.ANY, plan.ANY)
        redacted = {}
        for position, (key, item) in enumerate(value.items()):
            inner = Treatment.BLANK
            if treatment is Treatment.LAYOUTS and isinstance(key, str):
                key, inner = self._name(key), Treatment.NAME
            elif treatment is Treatment.FIELDS and isinstance(key, str):
                inner = treatment_of(key) if key in self._public_words else inner
                key = self._name(key)
            elif not (key_node.kind is Kind.CHOICE and key in key_node.choices):
                key = _blank_key(key, position)
            redacted[key] = self._value(item, item_node, inner)
        return redacted

    def _tensor(self, parts: list[Any], keeps_nans: bool) -> list[Any]:
        if len(parts) != 3 or not isinstance(parts[0], str) or not isinstance(parts[1], list):
            return list(map(self._blank, parts))
        dtype, shape, data = parts
        keeps_nans = keeps_nans and dtype in ("<f4", "float32")
        if type(data) is int:
            # An index that names no frame still names none.
            data = data if 0 <= data < len(self._frame_sizes) else len(self._frame_sizes) - 1
            self._logprob_frames |= {data} if keeps_nans else set()
        elif isinstance(data, Ext) and keeps_nans:
            data = Ext(data.code, _only_nans(data.data))
        else:
            data = self._blank(data)
        # Sizes that add up to the data are no tokens. Others become sizes that are as wrong.
        frame_size = self._frame_sizes[data] if type(data) is int else 0
        is_whole = _is_tensor(dtype, shape, len(data.data) if isinstance(data, Ext) else frame_size)
        return [self._name(dtype), shape if is_whole else [-1] * len(shape), data]

    def _scalar(self, value: Any, treatment: Treatment) -> Any:
        if isinstance(value, str):
            return value and self._text(value, treatment)
        if isinstance(value, bytes):
            return blank_bytes(value)
        if isinstance(value, Ext):
            return Ext(value.code, bytes(len(value.data)))
        if self._fits and treatment in (*_COUNTS, Treatment.SHAPE):
            return value
        if isinstance(value, float):
            return 0.0 if math.isfinite(value) else float(str(value))  # a NaN has spare bits
        return self._token(value, treatment) if treatment in _TOKENS else 0

    def _token(self, token: int, treatment: Treatment) -> int:
        if not 0 <= token < LARGEST_VOCABULARY:
            return -1 if token < 0 else LARGEST_VOCABULARY
        if treatment is Treatment.STOP_TOKEN:
            return self._pseudonyms.stop_token(token)
        return self._pseudonyms.output_token(token) if treatment is Treatment.OUTPUT_TOKEN else 0

    def _text(self, text: str, treatment: Treatment) -> str:
        if treatment in (Treatment.VERSION, Treatment.FIELDS) and _VERSION.fullmatch(text):
            return text
        if treatment in (Treatment.NAME, Treatment.VERSION, Treatment.FIELDS):
            return self._name(text)
        if treatment is Treatment.ADDRESS:
            return self._pseudonyms.address(text)
        return BLANK_TEXT

    def _name(self, name: str) -> str:
        return name if name in self._public_words else self._pseudonyms.name(name)


def _of_item(item: object, treatment: Treatment, numbers: int) -> Treatment:
    """Return the treatment of an item in a list that holds so many numbers."""
    if treatment is Treatment.FIELDS and isinstance(item, (int, float)):
        # A call's bare argument may be a timeout or a level of sleep. Several may be tokens.
        is_setting = numbers == 1 and abs(item) <= _LARGEST_ARGUMENT
        return Treatment.NUMBER if is_setting else Treatment.BLANK
    if treatment is Treatment.FIELDS and isinstance(item, list):
        return Treatment.NAME
    if treatment is Treatment.NUMBER and isinstance(item, float):
        return Treatment.BLANK  # a column of log probabilities, say
    return treatment


def _blank_key(key: object, position: int) -> int | str:
    """Keys stay distinct, and one that was a number, such as a token's id, stays a number."""
    if isinstance(key, int):
        return position
    return str(position) if isinstance(key, str) and key.isdecimal() else f"{BLANK_TEXT}_{position}"
