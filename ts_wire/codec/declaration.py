"""What a class statement says about a struct: its layout, its tag and its family."""

import threading
from collections.abc import Callable
from typing import Any, get_args

from ts_wire.codec.formats import Format
from ts_wire.codec.plan import WIRE, Kind, Layout, Maker, Node, Struct, Style
from ts_wire.errors import DeclarationError

ATTRIBUTE = "__wire__"
# Called when a tag changes hands, so that the native core drops its tag tables.
redeclaration_listeners: list[Callable[[], None]] = []
_lock = threading.Lock()


class Declaration:
    """One class that has fields: a `Wire` class, or another in one style.

    Attributes:
        tag: Its name in errors and in JSON.
        wire_tag: What stands for it on the wire, if anything does.
        tag_field: The key of that tag, if the layout is a map.
        annotation: The class, with its type arguments if it is generic.
        omits_defaults: A map leaves out the fields that hold their defaults.
        forbids_unknown: Fields that are not declared are an error. Otherwise a `Wire` class keeps
            them, and any other skips them.
        variants: The tagged classes that this one decodes, by tag: itself and, for a `Wire`
            class, its subclasses.
        contested: Tags that classes of two modules claim. Neither is decoded from here.
        node: The plan of a value of this class.
        struct: The plan of its fields, once `struct_of` has built it.
        native: The native core's compiled form, once it has one.
    """

    def __init__(
        self,
        cls: type,
        layout: Layout,
        tag: str | int,
        is_family: bool = False,
        *,
        tag_field: str | None = None,
        omits_defaults: bool = False,
        forbids_unknown: bool = False,
        maker: Maker = Maker.WIRE,
        annotation: Any = None,
        style: Style = WIRE,
    ) -> None:
        is_tagged = layout == "tagged" or tag_field is not None
        if maker is Maker.WIRE:
            _check_options(cls, layout, tag, tag_field)
        if is_family and not is_tagged:
            raise DeclarationError(f"{cls.__name__}: a family needs layout='tagged' or 'map'")
        self.cls = cls
        self.layout = layout
        self.tag = tag if isinstance(tag, str) else cls.__name__
        self.wire_tag = tag if is_tagged else None
        self.tag_field = tag_field
        self.omits_defaults = omits_defaults
        self.forbids_unknown = forbids_unknown
        self.maker = maker
        self.annotation = cls if annotation is None else annotation
        self.style = style
        self.is_family = is_family
        self.is_sealed = False
        # `dataclass(slots=True)` builds a class again, and names the new one only afterwards.
        first = vars(cls).get(ATTRIBUTE)
        self.name_in_scope: str = (
            first.name_in_scope if first else cls.__qualname__.rpartition("<locals>.")[2]
        )
        self.variants: dict[Any, Declaration] = {}
        if is_tagged and maker is not Maker.WIRE:
            self.variants[tag] = self
        self.contested: dict[Any, set[str]] = {}
        self.struct: Struct | None = None
        self.native: object = None
        self.node = Node(Kind.TAGGED if is_tagged else Kind.STRUCT, self.tag, declarations=(self,))
        self.node.accepting(Format.MAP if layout == "map" else Format.ARRAY)

    def join_families(self) -> None:
        if self.wire_tag is None or self.is_family:
            return
        bases = filter(None, map(declaration_of, self.cls.__mro__))
        families = [
            base
            for base in bases
            if (base.layout, base.tag_field) == (self.layout, self.tag_field) and not base.is_sealed
        ]
        with _lock:
            for family in families:
                family._refuse_namesake(self)
            for family in families:
                family._admit(self)

    def _refuse_namesake(self, variant: "Declaration") -> None:
        holder = self.variants.get(variant.tag)
        if (
            holder is not None
            and holder.cls.__module__ == variant.cls.__module__
            and holder.name_in_scope != variant.name_in_scope
        ):
            raise DeclarationError(
                f"{variant.name_in_scope}: {holder.name_in_scope} has the tag {variant.tag!r} "
                f"already, so {self.cls.__name__} could not tell them apart"
            )

    def _admit(self, variant: "Declaration") -> None:
        tag, module = variant.tag, variant.cls.__module__
        holder = self.variants.get(tag)
        if tag in self.contested:
            self.contested[tag].add(module)
        elif holder is None:
            self.variants[tag] = variant
        elif not issubclass(variant.cls, holder.cls) and not _is_built_in(holder, module):
            # Within a module this is the same class, declared anew.
            if holder.cls.__module__ == module:
                self.variants[tag] = variant
            else:
                self.contested[tag] = {holder.cls.__module__, module}
                del self.variants[tag]
            for listener in redeclaration_listeners:
                listener()


def _check_options(cls: type, layout: object, tag: object, tag_field: object) -> None:
    if layout not in get_args(Layout):
        raise DeclarationError(f"{cls.__name__}: layout is 'tagged', 'array' or 'map'")
    if not isinstance(tag, str) or not tag.isprintable():
        raise DeclarationError(f"{cls.__name__}: a tag is a printable string")
    if tag_field is not None and not (layout == "map" and isinstance(tag_field, str)):
        raise DeclarationError(f"{cls.__name__}: tag_field is a string, and needs layout='map'")


def _is_built_in(holder: Declaration, other_module: str) -> bool:
    """The protocol's own messages keep their tags, whatever a program declares."""
    module = holder.cls.__module__
    return module.startswith("ts_wire.") and module != other_module


def declaration_of(cls: object) -> Declaration | None:
    """Return the declaration of a `Wire` class, or None for anything else."""
    found = vars(cls).get(ATTRIBUTE) if isinstance(cls, type) else None
    return found if isinstance(found, Declaration) else None
