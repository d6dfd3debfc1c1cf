"""What a message means, where only its names say so.

Our own classes declare their meaning. Those from another engine's schema cannot, nor can the tag
of a newer peer's operation. Engines name such things alike, and this module alone relies on that.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Kind, Node
from ts_wire.tensor.handle import TensorHandle

Direction: TypeAlias = Literal["to_engine", "from_engine"]

_REQUEST_ENDINGS = ("ReqInput", "Req")
_ENDINGS: dict[Direction, tuple[str, ...]] = {
    "to_engine": (*_REQUEST_ENDINGS, "ControlCall", "EncodeRequest", "HandshakeInitMessage"),
    "from_engine": (
        *("Output", "Out", "OutSlim", "ControlReplySlim", "LoadSnapshot"),
        *("ReadyMessage", "EngineCoreReadyResponse"),
    ),
}
_OUTCOME_FIELDS = ("success", "updated")
_BLANKS: dict[Kind, type] = {
    Kind.BOOL: bool,
    Kind.INT: int,
    Kind.FLOAT: float,
    Kind.STR: str,
    Kind.BYTES: bytes,
    Kind.LIST: list,
    Kind.VAR_TUPLE: tuple,
    Kind.DICT: dict,
}


class Outcome(NamedTuple):
    """What one engine said about one operation."""

    success: bool
    message: str


def direction_of(name: str) -> Direction | None:
    """Return which way a message with this name travels, if the name tells."""
    return next((way for way, endings in _ENDINGS.items() if name.endswith(endings)), None)


def reply_name(request: str) -> str | None:
    """Return what the reply to `request` would be called. Not every such reply exists."""
    if request.endswith(_REQUEST_ENDINGS):
        return request.removesuffix("Input") + "Output"
    return "ControlReplySlim" if request == "ControlCall" else None


def is_reply(name: str) -> bool:
    return name.endswith("ReqOutput") or name == "ControlReplySlim"


def outcome_of(reply: object) -> Outcome:
    """Return what any reply says: by its own `outcome()` if it has one, or else by its fields."""
    own = getattr(reply, "outcome", None)
    outcome = own() if callable(own) else outcome_in_fields(reply)
    return outcome if type(outcome) is Outcome else Outcome(*outcome)


def outcome_in_fields(reply: object) -> Outcome:
    success, message = True, getattr(reply, "message", None)
    for name in _OUTCOME_FIELDS:
        if hasattr(reply, name):
            success = getattr(reply, name) is not False
            break
    return Outcome(success, message if isinstance(message, str) else "")


def refusal_of(reply_type: type, message: str) -> Any:
    """Return a reply of this class that says no, or None if no such reply can be made up."""
    given = dict.fromkeys(_OUTCOME_FIELDS, False) | {"message": message}
    reply = _filled(reply_type, given)
    return None if outcome_of(reply).success else reply


def success_of(reply_type: type, message: object) -> Any:
    """Return a reply of this class that says yes."""
    return _filled(reply_type, dict.fromkeys(_OUTCOME_FIELDS, True) | {"message": message})


def _filled(cls: Any, given: dict[str, Any]) -> Any:
    """Build a struct from those of `given` that it has. Other required fields are left blank."""
    values = {
        field.attribute: given[field.name] if field.name in given else _blank(field.node)
        for field in struct_of(cls.__wire__).fields
        if field.required or field.name in given
    }
    return cls(**values)


def _blank(node: Node) -> Any:
    """Return the emptiest value of a type."""
    if Format.NIL in node.by_format:
        return None
    match node.kind:
        case Kind.UNION:
            return _blank(node.items[0])
        case Kind.TUPLE:
            return tuple(map(_blank, node.items))
        case Kind.CHOICE:
            return next(iter(node.choices.values()))
        case Kind.TENSOR:
            return TensorHandle(dtype="uint8", shape=(0,), data=b"")
        case Kind.STRUCT | Kind.TAGGED:
            declared = node.declarations[0]
            return _filled(next(iter(declared.variants.values()), declared).cls, {})
    return _BLANKS[node.kind]()
