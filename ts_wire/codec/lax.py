"""msgspec's `strict=False`: a number or a string may stand for a value of another type.

The plan of each value hands those formats to `_read`, so the back ends need not know of it.
"""

import functools
import math
import re
from dataclasses import MISSING
from typing import Any

from ts_wire.codec import faults, plan, refinements
from ts_wire.codec.faults import Fault
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Kind, Node

_NUMBER = re.compile(
    r"-?(?:(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?)|nan|inf|infinity)",
    re.ASCII | re.IGNORECASE,
)
_WORDS = {"true": True, "false": False, "null": None}
_MOST_DIGITS = 4300
_LARGEST_WHOLE_FLOAT = 1 << 53


def loosened(node: Node) -> Node:
    """Return the plan that reads what `node` does, and also what stands for that."""
    if any(member.kind in (Kind.CUSTOM, Kind.RAW) for member in node.by_format.values()):
        return node
    formats = [each for each in (Format.INT, Format.FLOAT) if each not in node.by_format]
    if getattr(node.by_format.get(Format.STR), "kind", None) is not Kind.STR:
        formats.append(Format.STR)
    if not formats:
        return node
    reader = Node(Kind.UNION, node.name, base=plan.ANY, refine=functools.partial(_read, node))
    by_format = node.by_format | reader.accepting(*formats).by_format
    return Node(Kind.UNION, node.name, (node,), by_format)


def _read(node: Node, value: Any, data: memoryview) -> Any:
    as_text, as_int = node.by_format.get(Format.STR), node.by_format.get(Format.INT)
    as_bool = node.by_format.get(Format.BOOL)
    takes_bools = as_bool is plan.BOOL
    counts_seconds = getattr(as_text, "name", "") in ("datetime", "timedelta") and (
        as_text is not None and as_text.kind is Kind.DELEGATED
    )
    number = value
    if type(value) is str:
        number = _parse(value, as_int) if as_int or takes_bools or counts_seconds else None
    if number is None:
        word = _WORDS.get(value.lower(), MISSING) if value.isascii() else MISSING
        if Format.NIL in node.by_format if word is None else word is not MISSING and takes_bools:
            return word
        return _as_member(node, as_text, value, data)
    member = node.by_format.get(Format.INT if type(number) is int else Format.FLOAT)
    if member is None:
        if type(number) is int:
            if takes_bools and number in (0, 1):
                return bool(number)
        elif as_int and as_int.kind is Kind.INT and _is_whole(number):
            return _as_member(node, as_int, int(number), data)
        member = as_text if counts_seconds else None
    return _as_member(node, member, number, data)


def _is_whole(number: float) -> bool:
    return number.is_integer() and abs(number) <= _LARGEST_WHOLE_FLOAT


def _parse(text: str, as_int: Node | None) -> int | float | None:
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    takes_any_int = as_int is not None and as_int.kind is Kind.INT
    if match["fraction"] == "" and len(text) <= _MOST_DIGITS:
        whole = int(text)
        if takes_any_int or -(1 << 63) <= whole < 1 << 64:
            return whole
    number = float(text)
    is_decimal = as_int is not None and as_int.kind is Kind.DELEGATED
    if math.isinf(number) and match["fraction"] is not None and not is_decimal:
        raise Fault("the number in this str is out of range")
    return number


def _as_member(node: Node, member: Node | None, value: Any, data: memoryview) -> Any:
    if member is not None and member.kind is Kind.CHOICE:
        value = refinements.choose(member, value)
    if member is None or value is MISSING:
        raise faults.unexpected(node, data, 0)
    return refinements.refine(member, float(value) if member.kind is Kind.FLOAT else value, data)
