"""Turns type annotations and classes into plans."""

import collections.abc as abc
import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Annotated, Any, Final, Literal, TypeVar, Union, get_args, get_origin

from ts_wire.codec import classes, hints, lax, plan, refinements, unions
from ts_wire.codec.classes import WIRE_NAME
from ts_wire.codec.constraints import constraints_of
from ts_wire.codec.declaration import Declaration, declaration_of
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Field, Kind, Maker, Node, Struct, Style
from ts_wire.codec.values import Ext, loaded_from_msgspec
from ts_wire.errors import DeclarationError
from ts_wire.tensor.handle import TensorHandle

__all__ = ["PROMPT", "UNORDERED", "WIRE_NAME", "complete", "node_of", "struct_of"]

# In `Annotated[list[X], UNORDERED]`: order means nothing, so a set may be given for the list.
UNORDERED: Final = "ts_wire.unordered"
# In `Annotated[list[int], PROMPT]`: decoding with `token_arrays=True` gives an array for the list.
PROMPT: Final = "ts_wire.prompt"

_SIMPLE: dict[object, Node] = {
    None: plan.NIL,
    type(None): plan.NIL,
    bool: plan.BOOL,
    int: plan.INT,
    float: plan.FLOAT,
    str: plan.STR,
    bytes: plan.BYTES,
}
_WIRE_ONLY: dict[object, Node] = {TensorHandle: plan.TENSOR, Ext: plan.EXT}
# What each collection decodes to.
_COLLECTIONS: dict[object, type] = {
    **dict.fromkeys([list, abc.Collection, abc.Sequence, abc.MutableSequence], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    frozenset: frozenset,
}
_QUALIFIERS = ("Final", "Required", "NotRequired", "ReadOnly")


def node_of(annotation: Any, style: Style = plan.WIRE) -> Node:
    """Return the plan of a type. Its classes' fields are planned when they are first needed.

    Raises:
        DeclarationError: The codec cannot carry it.
    """
    declaration = declaration_of(annotation)
    if declaration is not None:
        return declaration.node
    try:
        hash(annotation)
    except TypeError:
        return _value_node.__wrapped__(annotation, style)
    return _value_node(annotation, style)


def struct_of(declaration: Declaration) -> Struct:
    """Return the plan of a class's fields, building it on first use."""
    struct = declaration.struct
    if struct is None:
        # Stored first, so that a class that contains itself ends the recursion.
        struct = declaration.struct = _build_struct(declaration)
        try:
            for field in struct.fields:
                complete(field.node)
        except DeclarationError:
            declaration.struct = None
            raise
    return struct


def complete(node: Node) -> Node:
    """Plan the fields of every class in a type now, so that a fault in any of them shows."""
    for declaration in _declarations_in(node):
        struct_of(declaration)
    return node


def _declarations_in(node: Node) -> Iterator[Declaration]:
    yield from (declaration for declaration in node.declarations if not declaration.is_family)
    for item in node.items:
        yield from _declarations_in(item)


def _build_struct(declaration: Declaration) -> Struct:
    cls, style = declaration.cls, declaration.style
    if declaration.maker not in (Maker.STRUCT, Maker.NAMED_TUPLE):
        style = style._replace(is_hashed=False)
    fields: list[Field] = []
    positions: dict[Any, int] = {}
    for name, attribute, annotation, default, factory in classes.fields_of(declaration):
        try:
            node = plan.ANY if style.is_untyped else node_of(annotation(), style)
            if name in positions or name == declaration.tag_field:
                raise DeclarationError("the tag or another field has this wire name")
        except DeclarationError as error:
            placed = type(error)(f"{cls.__name__}.{attribute}: {error}")
            placed.path = (cls.__name__, attribute)
            raise placed from None
        positions[name] = len(fields)
        fields.append(Field(name, attribute, node, default, factory))
    return Struct(cls, declaration.tag, declaration.layout, tuple(fields), positions, declaration)


@functools.lru_cache(maxsize=1024, typed=True)
def _value_node(annotation: Any, style: Style) -> Node:
    try:
        node = _strict_node(annotation, style)
    except RecursionError:
        if not _is_alias(hints.class_of(annotation)):
            raise
        raise DeclarationError(f"the alias {annotation} contains itself") from None
    return lax.loosened(node) if style.is_lax else node


def _is_alias(annotation: Any) -> bool:
    return type(annotation).__name__ == "TypeAliasType"


def _strict_node(annotation: Any, style: Style) -> Node:
    annotation, marks = _unwrapped(annotation)
    node = _bare_node(annotation, style)
    words = [mark for mark in marks if isinstance(mark, str)]
    if node.kind is Kind.LIST and words:
        holds_prompt = PROMPT in words and node.items[0] is plan.INT
        node = dataclasses.replace(node, unordered=UNORDERED in words, holds_prompt=holds_prompt)
        node.accepting(Format.ARRAY)
    constraints = constraints_of(node, marks)
    return node if constraints is None else refinements.constrained(node, constraints)


def _unwrapped(annotation: Any) -> tuple[Any, tuple[object, ...]]:
    """Take off what does not change a type, and return it with the marks of any `Annotated`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated or getattr(origin, "_name", None) in _QUALIFIERS:
        inner, marks = _unwrapped(arguments[0])
        return inner, (*marks, *arguments[1:])
    if isinstance(annotation, typing.NewType):
        return _unwrapped(annotation.__supertype__)
    if _is_alias(alias := origin or annotation):
        values = dict(zip(alias.__type_params__, arguments, strict=False))
        return _unwrapped(hints.substituted(alias.__value__, values))
    if isinstance(annotation, TypeVar):
        if annotation.__constraints__:
            raise DeclarationError(f"{annotation} has constraints, so it needs an argument")
        return _unwrapped(annotation.__bound__ or Any)
    return annotation, ()


def _bare_node(annotation: Any, style: Style) -> Node:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Any or (origin is object and not style.as_msgspec):
        return plan.ANY_KEY if style.is_hashed else plan.ANY
    if origin is Union or origin is types.UnionType:
        unset = loaded_from_msgspec("UnsetType")
        members = [_strict_node(member, style) for member in arguments if member is not unset]
        return unions.union_node(members, style)
    if origin is Literal:
        return unions.literal_node(arguments, style)
    if origin is tuple:
        return _tuple(arguments if hasattr(annotation, "__args__") else (Any, ...), style)
    if origin is not None and not isinstance(origin, type):
        raise DeclarationError(f"the codec cannot carry {annotation!r}")
    node = _SIMPLE.get(origin) or _class_node(annotation, origin, style)
    if style.is_hashed and not style.as_msgspec and not _is_hashable(node):
        raise DeclarationError(f"{node.name} cannot be a map's key or a set's item")
    return node


def _class_node(annotation: Any, cls: Any, style: Style) -> Node:
    if cls in _COLLECTIONS:
        return _collection(_COLLECTIONS[cls], get_args(annotation), style)
    if issubclass(cls, Enum):
        return unions.enum_node(cls, style)
    if cls in _WIRE_ONLY and not style.as_msgspec:
        return _WIRE_ONLY[cls]
    if (refined := refinements.node_for(cls, style)) is not None:
        return refined
    if classes.maker_of(cls) is not None:
        return classes.declare(annotation if get_args(annotation) else cls, style).node
    if not style.as_msgspec:
        spelled = repr(annotation) if get_args(annotation) else cls.__name__
        raise DeclarationError(f"the codec cannot carry {spelled}")
    anything = plan.KEY_CONTENT if style.is_hashed else plan.ANY
    return Node(Kind.CUSTOM, cls.__name__, (anything,), cls=annotation).accepting(
        *anything.by_format
    )


def _is_hashable(node: Node) -> bool:
    if node.declarations:
        return node.declarations[0].cls.__hash__ is not None
    return node.kind not in (Kind.LIST, Kind.DICT, Kind.TENSOR) and node.cls not in (set, bytearray)


def _short(node: Node) -> str:
    return "any" if node.kind is Kind.ANY else node.name


def _collection(cls: type, arguments: Sequence[Any], style: Style) -> Node:
    hashed, plain = style._replace(is_hashed=True), style._replace(is_hashed=False)
    styles = [hashed, plain] if cls is dict else [plain] if cls is list else [hashed]
    if len(arguments) not in (0, len(styles)):
        raise DeclarationError(f"{cls.__name__} cannot have {len(arguments)} type arguments")
    items = tuple(map(node_of, arguments or (Any, Any), styles))
    name = f"{cls.__name__}[{', '.join(map(_short, items))}]"
    if cls is dict:
        return Node(Kind.DICT, name, items).accepting(Format.MAP)
    if cls is list:
        return Node(Kind.LIST, name, items).accepting(Format.ARRAY)
    return Node(Kind.SET, name, items, cls=cls, unordered=True).accepting(Format.ARRAY)


def _tuple(arguments: tuple[Any, ...], style: Style) -> Node:
    if len(arguments) == 2 and arguments[1] is ...:
        item = node_of(arguments[0], style)
        return Node(Kind.VAR_TUPLE, f"tuple[{_short(item)}, ...]", (item,)).accepting(Format.ARRAY)
    items = tuple(node_of(argument, style) for argument in arguments if argument != ())
    name = f"tuple[{', '.join(map(_short, items))}]"
    return Node(Kind.TUPLE, name, items).accepting(Format.ARRAY)
