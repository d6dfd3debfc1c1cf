"""Defaults, which a description holds in the JSON notation."""

import json
from typing import Any

from ts_wire.codec import plan
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.codec.limits import Limits
from ts_wire.schema import limits
from ts_wire.schema.model import UNSET, FieldSpec
from ts_wire.streams import Encoder

_LIMITS = Limits(max_depth=16, max_bytes=limits.MAX_DEFAULT_BYTES)


def notation_of(value: Any) -> Any:
    """Return a plain value in the JSON notation.

    Raises:
        EncodeError: msgpack cannot carry it, or it is past a limit.
    """
    Encoder(limits=_LIMITS).write(value)
    return to_json(value)


def value_of(notation: Any) -> Any:
    """Return a new copy of the plain value that `notation` spells.

    Raises:
        EncodeError: The notation is broken.
    """
    return from_json(plan.ANY, notation)


def spelled(field: FieldSpec) -> str:
    if field.required:
        return "required"
    if field.computed_default == UNSET:
        return "left out"
    if field.computed_default is not None:
        return f"computed ({field.computed_default})"
    return "nil" if field.default is None else json.dumps(field.default)
