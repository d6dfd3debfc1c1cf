"""What a class statement says about a struct: its layout, its tag and its family."""

import threading
from collections.abc import Callable
from typing import get_args

from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Kind, Layout, Node, Struct
from ts_wire.errors import DeclarationError

ATTRIBUTE = "__wire__"
# Called when a tag changes hands, so that the native core drops its tag tables.
redeclaration_listeners: list[Callable[[], None]] = []
_lock = threading.Lock()


class Declaration:
    """One `Wire` class.

    Attributes:
        variants: The tagged classes that this one decodes: itself and its subclasses, by tag.
        contested: Tags that classes of two modules claim. Neither is decoded from here.
        node: The plan of a value of this class.
        struct: The plan of its fields, once `struct_of` has built it.
        native: The native core's compiled form, once it has one.
    """

    def __init__(self, cls: type, layout: Layout, tag: str, is_family: bool) -> None:
        if layout not in get_args(Layout):
            raise DeclarationError(f"{cls.__name__}: layout is 'tagged', 'array' or 'map'")
        if not isinstance(tag, str) or not tag.isprintable():
            raise DeclarationError(f"{cls.__name__}: a tag is a printable string")
        if is_family and layout != "tagged":
            raise DeclarationError(f"{cls.__name__}: a family needs layout='tagged'")
        self.cls = cls
        self.layout = layout
        self.tag = tag
        self.is_family = is_family
        self.is_sealed = False
        self.variants: dict[str, Declaration] = {}
        self.contested: dict[str, set[str]] = {}
        self.struct: Struct | None = None
        self.native: object = None
        kind = Kind.TAGGED if layout == "tagged" else Kind.STRUCT
        self.node = Node(kind, tag, declarations=(self,))
        self.node.accepting(Format.MAP if layout == "map" else Format.ARRAY)

    def join_families(self) -> None:
        if self.layout != "tagged" or self.is_family:
            return
        with _lock:
            for base in self.cls.__mro__:
                family = vars(base).get(ATTRIBUTE)
                if family is not None and family.layout == "tagged" and not family.is_sealed:
                    family._admit(self)

    def _admit(self, variant: "Declaration") -> None:
        tag, module = variant.tag, variant.cls.__module__
        holder = self.variants.get(tag)
        if tag in self.contested:
            self.contested[tag].add(module)
        elif holder is None:
            self.variants[tag] = variant
        elif not issubclass(variant.cls, holder.cls) and not _is_built_in(holder, module):
            # Within a module this is a redefinition; `dataclass(slots=True)` makes one each time.
            if holder.cls.__module__ == module:
                self.variants[tag] = variant
            else:
                self.contested[tag] = {holder.cls.__module__, module}
                del self.variants[tag]
            for listener in redeclaration_listeners:
                listener()


def _is_built_in(holder: Declaration, other_module: str) -> bool:
    """The protocol's own messages keep their tags, whatever a program declares."""
    module = holder.cls.__module__
    return module.startswith("ts_wire.") and module != other_module


def declaration_of(cls: object) -> Declaration | None:
    """Return the declaration of a `Wire` class, or None for anything else."""
    found = vars(cls).get(ATTRIBUTE) if isinstance(cls, type) else None
    return found if isinstance(found, Declaration) else None
