"""`module:Name`, the one kind of source that is imported, and the classes that it stands for."""

import contextlib
import importlib
import os
import re
import sys
import traceback
import types
import typing
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from ts_wire.codec import classes, hints, plan
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.faults import nearest
from ts_wire.codec.plan import Maker
from ts_wire.schema.describe import variants_of
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.model import as_name

_KINDS = "a msgspec Struct, a dataclass, a Wire class or family, or a union of them"


def is_reference(source: str) -> bool:
    """A file may have a colon in its name, and a Windows path has one after its drive."""
    return bool(re.fullmatch(r"[^:]*:[\w.,]*", source)) and not os.path.exists(source)


def import_reference(reference: str) -> list[Any]:
    """Return what `module:Name` or `module:First,Second` names, with a tagged Struct's subclasses.

    Raises:
        SchemaError: The module cannot be imported, or lacks a name.
    """
    module_name, _, names = reference.partition(":")
    is_path = module_name.endswith(".py") and os.path.exists(module_name)
    words = re.split("[.,]", f"{module_name}.{names}")
    if is_path or not all(word.isidentifier() for word in words):
        raise SchemaError(
            f"{as_name(reference)}: expected module:Name, such as engine.messages:Request, "
            "with a module's name rather than its path"
        )
    module, found = _imported(module_name), []
    for name in names.split(","):
        value: Any = module
        for part in name.split("."):
            if not hasattr(value, part):
                raise SchemaError(f"{module_name} has no {name!r}{nearest(part, dir(value))}")
            value = getattr(value, part)
        found += _with_subclasses(value)
    return found


def _with_subclasses(value: Any) -> list[Any]:
    """msgspec has no families. An engine derives its messages from one tagged Struct instead."""
    if classes.maker_of(value) is not Maker.STRUCT or value.__struct_config__.tag is None:
        return [value]
    return [value, *(each for sub in value.__subclasses__() for each in _with_subclasses(sub))]


def _imported(name: str) -> types.ModuleType:
    # As `python -m` would have it. It stays, for the imports that the module puts off.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        # Engines print and log when they are imported, which must not end up in our output.
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise SchemaError(
                f"there is no module {error.name!r} in the current folder or in the packages of "
                f"{sys.executable}"
            ) from None
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = [
            f" ({each.filename}:{each.lineno})"
            for each in frames
            if "importlib" not in each.filename
        ]
        reason = as_name(f"{type(error).__name__}: {error}", 1_000) + "".join(places[-1:])
        raise SchemaError(
            f"importing {name} raised {reason}; a folder or a file is read without importing it"
        ) from error


def messages_of(*annotations: Any) -> list[Declaration]:
    """Return the classes that classes, families and unions stand for, each once.

    Raises:
        SchemaError: One of them is none of these, or has no variants.
    """
    found = (declaration for each in annotations for declaration in _messages_of(each))
    return list(dict.fromkeys(found))


def _messages_of(annotation: Any) -> Iterator[Declaration]:
    origin = get_origin(annotation)
    if origin is typing.Union or origin is types.UnionType:
        members = (each for each in get_args(annotation) if each is not type(None))
        yield from messages_of(*members)
    elif origin is typing.Annotated:
        yield from _messages_of(get_args(annotation)[0])
    elif type(annotation).__name__ == "TypeAliasType":
        yield from _messages_of(annotation.__value__)
    elif classes.maker_of(hints.class_of(annotation)) is None:
        raise SchemaError(f"expected {_KINDS}, got {as_name(repr(annotation))}")
    else:
        declaration = classes.declare(annotation, plan.MSGSPEC)
        variants = variants_of(declaration)
        if not variants:
            raise SchemaError(
                f"the family {declaration.tag} has no variants: name a module that imports them"
            )
        yield from variants
