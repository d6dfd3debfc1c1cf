"""Turns type annotations and dataclasses into plans."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ts_wire.codec import plan
from ts_wire.codec.declaration import Declaration, declaration_of
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import UNKNOWN_FIELDS, Field, Kind, Node, Struct
from ts_wire.errors import DeclarationError
from ts_wire.tensor.handle import TensorHandle

# In `Annotated[list[X], UNORDERED]`: order means nothing, so a set may be given for the list.
UNORDERED = "ts_wire.unordered"
# In `Annotated[list[int], PROMPT]`: decoding with `token_arrays=True` gives an array for the list.
PROMPT = "ts_wire.prompt"
# In a dataclass field's metadata: the field's name on the wire, where Python cannot spell it.
WIRE_NAME = "wire_name"
RESERVED_NAMES = frozenset({"encode", "encode_frames", "decode", "decode_frames", "tag", "knows"})

_SIMPLE: dict[object, Node] = {
    None: plan.NIL,
    type(None): plan.NIL,
    bool: plan.BOOL,
    int: plan.INT,
    float: plan.FLOAT,
    str: plan.STR,
    bytes: plan.BYTES,
    TensorHandle: plan.TENSOR,
    Any: plan.ANY,
    object: plan.ANY,
}
_UNHASHABLE = (Kind.LIST, Kind.DICT, Kind.TENSOR, Kind.STRUCT, Kind.TAGGED)


def node_of(annotation: Any) -> Node:
    """Return the plan of a type.

    Raises:
        DeclarationError: The codec cannot carry it.
    """
    declaration = declaration_of(annotation)
    if declaration is not None:
        return declaration.node
    try:
        hash(annotation)
    except TypeError:
        return _build_node(annotation)
    return _cached_node(annotation)


def struct_of(declaration: Declaration) -> Struct:
    """Return the plan of a class's fields, building it on first use."""
    struct = declaration.struct
    if struct is None:
        # Stored first, so that a class that contains itself ends the recursion.
        struct = declaration.struct = _build_struct(declaration)
        try:
            for field in struct.fields:
                for nested in _declarations_in(field.node):
                    struct_of(nested)
        except DeclarationError:
            declaration.struct = None
            raise
    return struct


def _declarations_in(node: Node) -> Iterator[Declaration]:
    yield from (declaration for declaration in node.declarations if not declaration.is_family)
    for item in node.items:
        yield from _declarations_in(item)


def _build_struct(declaration: Declaration) -> Struct:
    cls: Any = declaration.cls
    if declaration.is_family:
        raise DeclarationError(f"{cls.__name__} is a family: only its variants go on the wire")
    for base in cls.__mro__:
        if declaration_of(base) and "__dataclass_fields__" not in vars(base):
            for name, annotation in inspect.get_annotations(base).items():
                if "ClassVar" not in str(annotation):
                    raise DeclarationError(f"{base.__name__}.{name}: the class needs @dataclass")
    fields = []
    stored = {field.name for field in dataclasses.fields(cls)}
    for name, field in cls.__dataclass_fields__.items():
        try:
            if name in stored and name != UNKNOWN_FIELDS:
                fields.append(_build_field(cls, field))
            elif name == UNKNOWN_FIELDS and _owner(cls, field).__module__ != "ts_wire.wire":
                raise DeclarationError("that name holds the fields of newer peers")
            elif "InitVar" in str(field.type):
                raise DeclarationError("an InitVar is not stored, so it cannot be sent")
        except DeclarationError as error:
            placed = DeclarationError(f"{cls.__name__}.{name}: {error}")
            placed.path = (cls.__name__, name)
            raise placed from None
    positions = {field.name: position for position, field in enumerate(fields)}
    for position, field in enumerate(fields):
        if positions[field.name] != position:
            raise DeclarationError(f"{cls.__name__}.{field.name}: two fields have this wire name")
    return Struct(cls, declaration.tag, declaration.layout, tuple(fields), positions)


def _build_field(cls: type, field: "dataclasses.Field[Any]") -> Field:
    if field.name in RESERVED_NAMES:
        raise DeclarationError(
            "the name would hide a method; rename the field, "
            f"and give it metadata={{{WIRE_NAME!r}: {field.name!r}}}"
        )
    if not field.init:
        raise DeclarationError("decoding cannot set a field with init=False")
    name = field.metadata.get(WIRE_NAME, field.name)
    if not isinstance(name, str) or not name.isprintable():
        raise DeclarationError(f"{WIRE_NAME} is a printable string")
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    return Field(name, field.name, node_of(_resolved_type(cls, field)), field.default, factory)


def _owner(cls: type, field: "dataclasses.Field[Any]") -> type:
    """Return the class whose body declared `field`."""
    return next(
        base
        for base in reversed(cls.__mro__)
        if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
    )


def _resolved_type(cls: type, field: "dataclasses.Field[Any]") -> Any:
    owner = _owner(cls, field)
    module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"field": field.type})
    try:
        hints = typing.get_type_hints(holder, module_names, {owner.__name__: owner}, True)
    except RecursionError:
        raise
    except Exception as error:
        raise DeclarationError(f"cannot resolve the annotation: {error}") from None
    return hints["field"]


def _build_node(annotation: Any) -> Node:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        node = node_of(arguments[0])
        if node.kind is Kind.LIST and any(mark is UNORDERED for mark in arguments[1:]):
            return Node(Kind.LIST, node.name, node.items, unordered=True).accepting(Format.ARRAY)
        holds_ints = node.kind is Kind.LIST and node.items[0] is plan.INT
        if holds_ints and any(mark is PROMPT for mark in arguments[1:]):
            return Node(Kind.LIST, node.name, node.items, holds_prompt=True).accepting(Format.ARRAY)
        return node
    if origin is Union or origin is types.UnionType:
        return _union([node_of(member) for member in arguments])
    if origin is Literal:
        return _literal(arguments)
    if origin is list and len(arguments) <= 1:
        item = node_of(arguments[0]) if arguments else plan.ANY
        return Node(Kind.LIST, f"list[{_short(item)}]", (item,)).accepting(Format.ARRAY)
    if origin is tuple:
        return _tuple(arguments if hasattr(annotation, "__args__") else (Any, ...))
    if origin is dict and len(arguments) in (0, 2):
        key, value = map(node_of, arguments or (Any, Any))
        name = f"dict[{_short(key)}, {_short(value)}]"
        return Node(Kind.DICT, name, (_as_key(key), value)).accepting(Format.MAP)
    if isinstance(origin, type) and issubclass(origin, Enum):
        node = _choice(origin.__name__, [(member.value, member) for member in origin])
        node.enum = origin
        return node
    if declaration_of(origin) is not None:
        return node_of(origin)
    if isinstance(annotation, typing.NewType):
        return node_of(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        try:
            return node_of(annotation.__value__)
        except RecursionError:
            raise DeclarationError(f"the alias {annotation} contains itself") from None
    for simple, node in _SIMPLE.items():
        if annotation is simple:
            return node
    raise DeclarationError(f"the codec cannot carry {_spelled(annotation)}{_remedy(origin)}")


_cached_node = functools.lru_cache(maxsize=512, typed=True)(_build_node)


def _spelled(annotation: Any) -> str:
    is_plain_class = isinstance(annotation, type) and not get_args(annotation)
    return annotation.__name__ if is_plain_class else repr(annotation)


def _remedy(origin: Any) -> str:
    if origin is set or origin is frozenset:
        return "; declare a list, since peers send sets ordered and with duplicates"
    if dataclasses.is_dataclass(origin):
        return "; derive it from Wire"
    if getattr(origin, "__name__", "") in ("ndarray", "Tensor"):
        return "; declare a TensorHandle, which takes arrays too"
    return ""


def _short(node: Node) -> str:
    return "any" if node.kind is Kind.ANY else node.name


def _tuple(arguments: tuple[Any, ...]) -> Node:
    if len(arguments) == 2 and arguments[1] is ...:
        item = node_of(arguments[0])
        return Node(Kind.VAR_TUPLE, f"tuple[{_short(item)}, ...]", (item,)).accepting(Format.ARRAY)
    items = tuple(node_of(argument) for argument in arguments if argument != ())
    name = f"tuple[{', '.join(map(_short, items))}]"
    return Node(Kind.TUPLE, name, items).accepting(Format.ARRAY)


def _as_key(node: Node) -> Node:
    """Return the form of `node` whose values Python can hash."""
    if node.kind in _UNHASHABLE:
        raise DeclarationError(f"{node.name} cannot be a map's key")
    if node.kind is Kind.ANY:
        return plan.ANY_KEY
    items = tuple(map(_as_key, node.items))
    if node.kind is Kind.UNION:
        return _union(items)
    return Node(node.kind, node.name, items).accepting(Format.ARRAY) if items else node


def _literal(values: tuple[Any, ...]) -> Node:
    given = [value for value in values if value is not None]
    node = _choice("one of " + ", ".join(map(repr, given)), [(value, value) for value in given])
    return _union([node, plan.NIL]) if None in values else node


def _choice(name: str, choices: Sequence[tuple[Any, object]]) -> Node:
    kinds = {type(value) for value, _ in choices}
    if not kinds or not kinds <= {int, str}:
        raise DeclarationError(f"the values of {name} must be integers or strings")
    formats = [Format.INT if kind is int else Format.STR for kind in kinds]
    return Node(Kind.CHOICE, name, choices=dict(choices)).accepting(*formats)


def _union(given: Sequence[Node]) -> Node:
    flat = [item for node in given for item in (node.items if node.kind is Kind.UNION else [node])]
    if plan.ANY in flat:
        return plan.ANY
    members = _merged(list(dict.fromkeys(flat)))
    if len(members) == 1:
        return members[0]
    members.sort(key=lambda member: member is plan.NIL)
    union = Node(Kind.UNION, " or ".join(member.name for member in members), tuple(members))
    # A float takes integers only if no other member does.
    for member in sorted(members, key=lambda member: member is plan.FLOAT):
        for format in member.by_format:
            rival = union.by_format.setdefault(format, member)
            if rival is not member and member is not plan.FLOAT:
                raise DeclarationError(
                    f"{rival.name} and {member.name} are both a msgpack {format.name.lower()}, "
                    "so a reader could not tell them apart"
                )
    return union


def _merged(members: list[Node]) -> list[Node]:
    """Join the members that their values tell apart: tagged classes, and literals."""
    tagged = [member for member in members if member.kind is Kind.TAGGED]
    literals = [member for member in members if member.kind is Kind.CHOICE and not member.enum]
    if len(tagged) > 1:
        name = " or ".join(member.name for member in tagged)
        declarations = tuple(each for member in tagged for each in member.declarations)
        joined = Node(Kind.TAGGED, name, declarations=declarations).accepting(Format.ARRAY)
        members = [joined, *(member for member in members if member not in tagged)]
    if len(literals) > 1:
        joined = _literal(tuple(value for member in literals for value in member.choices))
        members = [joined, *(member for member in members if member not in literals)]
    return members
