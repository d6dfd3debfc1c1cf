"""Resolves a field's annotation: its quoted names, and a generic class's type variables."""

import inspect
import sys
import typing
from collections import ChainMap
from typing import Any, Generic, TypeVar, get_args, get_origin

from ts_wire.errors import DeclarationError


def class_of(annotation: Any) -> Any:
    """Return `Box` for `Box[int]`, and a class itself."""
    return get_origin(annotation) or annotation


def ancestors(annotation: Any) -> dict[type, dict[Any, Any]]:
    """Return a class and its bases, nearest first, each with the values of its type variables."""
    cls = class_of(annotation)
    values = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    found = {base: values if base is cls else {} for base in cls.__mro__}
    # A TypedDict's bases are only here, and not in its `__mro__`.
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        if isinstance(class_of(base), type) and class_of(base) is not Generic:
            inherited = ancestors(substituted(base, values) if get_args(base) else base)
            found |= {each: its for each, its in inherited.items() if its or each not in found}
    return found


def substituted(annotation: Any, values: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return values.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ())
    if not values or not variables or not isinstance(variables, tuple):
        return annotation
    return annotation[tuple(values.get(variable, variable) for variable in variables)]


def resolved(annotation: Any, owner: type, values: dict[Any, Any]) -> Any:
    """Return the type that `owner`'s body means by an annotation."""
    names = ChainMap(
        {owner.__name__: owner},
        {each.__name__: each for each in getattr(owner, "__type_params__", ())},
        getattr(sys.modules.get(owner.__module__), "__dict__", {}),
        dict(vars(owner)),
    )
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    try:
        return substituted(typing.get_type_hints(holder, {}, names, True)["field"], values)
    except RecursionError:
        raise
    except Exception as error:
        raise DeclarationError(f"cannot resolve the annotation: {error}") from None


def field_type(annotation: Any, name: str, otherwise: Any = Any) -> Any:
    """Return the type of a class's field, as the nearest body that annotates it has it."""
    try:
        owners = [
            (written[name], owner, values)
            for owner, values in ancestors(annotation).items()
            if name in (written := inspect.get_annotations(owner))
        ]
    except NameError as error:  # Python 3.14 evaluates annotations only now
        raise DeclarationError(f"cannot resolve the annotation: {error}") from None
    if not owners:
        return otherwise
    if issubclass(class_of(annotation), dict):
        # A TypedDict copies its bases' annotations, so the farthest that has this one wrote it.
        return resolved(*[each for each in owners if each[0] == owners[0][0]][-1])
    return resolved(*owners[0])
