"""Finds what may be a message but cannot be read without running the source."""

import ast
import builtins
import sys
from collections.abc import Iterator

from ts_wire.schema.source.constants import Constants
from ts_wire.schema.source.declarations import Declarations
from ts_wire.schema.source.scopes import Class, Scope
from ts_wire.schema.source.survey import WIRE_OPTIONS

# No class of these is a struct, unless it is one that `Declarations` knows by name.
_LIBRARIES = {
    *sys.stdlib_module_names,
    "typing_extensions",
    "msgspec",
    "numpy",
    "pydantic",
    "torch",
}


def unread_classes(
    scope: Scope, constants: Constants, declarations: Declarations
) -> Iterator[tuple[Class, str]]:
    """Yield each such class of a module, with the reason."""

    def suspect_base(cls: Class) -> str | None:
        """Return a base from outside the source, if the class has the look of a struct."""
        has_options = any(each.arg in WIRE_OPTIONS for each in cls.node.keywords)
        if has_options or any(isinstance(each, ast.AnnAssign) for each in cls.node.body):
            unknown = (name for name in constants.ancestors(cls) if not _is_known(name))
            return min(unknown, default=None)
        return None

    for cls in (cls for outer in scope.classes for cls in outer.with_nested()):
        if declarations.is_struct(cls):
            if not cls.is_final and cls.is_conditional:
                yield cls, "not read: a condition chooses between it and a later class of its name"
        elif base := suspect_base(cls):
            yield cls, f"not read: it may be a struct, but its base {base} is not in the source"
    for cls in scope.hidden_classes():
        if declarations.is_struct(cls) or suspect_base(cls):
            yield cls, "not read: it is declared inside a function, a loop or a match"


def _is_known(base: str) -> bool:
    return base.partition(".")[0] in _LIBRARIES or hasattr(builtins, base)
