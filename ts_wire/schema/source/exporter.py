"""Describes the structs of an engine's source."""

import ast
import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, cast

from ts_wire.errors import EncodeError
from ts_wire.messages import conventions
from ts_wire.schema import defaults, limits
from ts_wire.schema.errors import SchemaError, SourceError
from ts_wire.schema.file.reader import is_choice, loads
from ts_wire.schema.file.writer import dumps
from ts_wire.schema.model import UNSET, Choice, Description, FieldSpec, StructSpec, as_name
from ts_wire.schema.source.annotations import Annotations
from ts_wire.schema.source.constants import EMPTY_VALUES, Constants, NotConstantError
from ts_wire.schema.source.declarations import Declarations, Slot
from ts_wire.schema.source.files import Files
from ts_wire.schema.source.names import Names
from ts_wire.schema.source.scopes import Class, Expression
from ts_wire.schema.source.survey import survey
from ts_wire.schema.source.unread import unread_classes
from ts_wire.text import counted


def export_files(files: Files, everything: bool = False) -> Description:
    try:
        schema = _Exporter(files, everything).schema()
    except RecursionError:
        raise SourceError(f"{files.name}: its declarations nest too deeply to follow") from None
    except MemoryError:
        raise SourceError(f"{files.name}: its declarations do not fit in memory") from None
    except ValueError as error:  # an integer with too many digits to print
        raise SourceError(f"{files.name}: cannot be described: {error}") from None
    try:
        # What a file could not hold is refused here, so that every export can be read back.
        return loads(dumps(schema))
    except SchemaError as error:
        raise SourceError(f"{files.name}: cannot be described: {error}") from None


class _Exporter:
    def __init__(self, files: Files, everything: bool) -> None:
        self._name = as_name(files.name or "/")
        if files.uses_ts_wire():
            files.borrow_own_messages()
        self._borrowed = sorted(files.borrowed)
        self._survey = survey(files, everything)
        self._remarks = list(files.unread)
        self._class_names: dict[Class, str] = {}
        self._taken: set[str] = set()
        self._queue: list[Class] = []
        self._names = Names(files)
        self._names.admit(self._survey.paths)
        self._constants = Constants(self._names)
        self._declarations = Declarations(self._names, self._constants, self._remark)
        self._annotations = Annotations(
            self._names,
            self._constants,
            self._declarations,
            self._name_of,
            self._variants_of,
            self._survey.has_own_tensors,
        )

    def schema(self) -> Description:
        structs: dict[Class, StructSpec] = {}
        for group in self._roots():
            for cls in group:
                self._name_of(cls)
            while self._queue:
                batch, self._queue = self._queue, []
                structs |= {cls: self._struct(cls) for cls in batch}
        self._remark_on_the_unread()
        if not structs:
            why = "".join(f"; {as_name(remark, 1_000)}" for remark in self._remarks[:3])
            raise SourceError(f"{self._name}: declares no msgspec Struct or Wire class{why}")
        if self._survey.skipped:
            self._remarks.append(
                f"left out the structs of {counted(self._survey.skipped, 'file')} with no tagged "
                "or array-like one, except those that messages contain; --all exports them"
            )
        paired = [self._with_reply(cls, struct) for cls, struct in structs.items()]
        return Description(
            name=self._name,
            messages={struct.name: struct for struct in paired},
            enums=self._annotations.enums,
            unions=self._unions(structs),
            remarks=tuple(as_name(remark, 1_000) for remark in dict.fromkeys(self._remarks)),
        )

    def _roots(self) -> list[list[Class]]:
        """Return the classes to describe, in the order that they claim names.

        Tagged arrays come first, then the other structs, then dataclasses that travel alone.
        """
        structs = self._structs_in(self._survey.paths)
        tagged = [
            cls
            for cls in structs
            if self._declarations.tag(cls) is not None and not self._declarations.of(cls).is_map
        ]
        neighbours = Counter(cls.outer.path for cls in tagged)
        decoded = [self._names.in_file(path, name) for path, name in self._survey.decoded]
        return [
            sorted(tagged, key=lambda cls: -neighbours[cls.outer.path]),
            structs,
            [c for c in decoded if isinstance(c, Class) and self._declarations.has_fields(c)],
        ]

    def _structs_in(self, paths: list[str]) -> list[Class]:
        """A family is left out, since it is never sent itself."""
        return [
            cls
            for path in paths
            for outer in self._names.scope(path).classes
            for cls in outer.with_nested()
            if cls.is_final and self._declarations.is_struct(cls)
            if not self._declarations.of(cls).is_family
        ]

    @functools.cached_property
    def _descendants(self) -> dict[Class, list[Class]]:
        descendants = defaultdict(list)
        for cls in self._structs_in([*self._survey.paths, *self._borrowed]):
            lineage = [cls]
            for each in lineage:
                bases = self._constants.bases(each)
                lineage += [b for b in bases if isinstance(b, Class) and b not in lineage]
            for ancestor in lineage[1:]:
                descendants[ancestor].append(cls)
        return descendants

    def _variants_of(self, cls: Class) -> list[Class]:
        """A tagged `Wire` class decodes its subclasses too. No other class does."""
        declarations = self._declarations
        if not declarations.is_wire(cls) or declarations.tag(cls) is None:
            return [cls]
        tagged = [each for each in self._descendants[cls] if declarations.tag(each) is not None]
        return tagged if declarations.of(cls).is_family else [cls, *tagged]

    def _unions(self, structs: dict[Class, StructSpec]) -> dict[str, tuple[str, ...]]:
        """Return the structs that derive from each base, by its name."""
        unions = {}
        for base, descendants in self._descendants.items():
            members = tuple(structs[each].name for each in descendants if each in structs)
            if members and base in structs:
                unions[structs[base].name] = members
            elif members and base.name not in self._taken and self._declarations.is_wire(base):
                unions[as_name(base.name)] = members
        return unions

    def _remark_on_the_unread(self) -> None:
        for path in self._survey.paths:
            scope = self._names.scope(path)
            for cls, reason in unread_classes(scope, self._constants, self._declarations):
                self._remark(cls, reason)
        calls = self._survey.calls
        self._remarks += [f"{place}: not read: structs that a call makes" for place in calls]
        self._remarks += self._names.unparsed.values()

    def _name_of(self, cls: Class) -> str:
        """Return the class's name, with its module's if another class has taken the bare one."""
        if cls not in self._class_names:
            module = cls.outer.path.removesuffix(".py").split("/")[1:]
            longer = [".".join([*module[-at:], cls.qualified_name]) for at in (1, 2, len(module))]
            choices = [cls.qualified_name, *longer, f"{cls.name}.{len(self._taken)}"]
            name = next(each for each in map(as_name, choices) if each not in self._taken)
            self._class_names[cls] = name
            self._taken.add(name)
            if self._declarations.has_fields(cls):
                self._queue.append(cls)
            if len(self._taken) > limits.MAX_STRUCTS:
                raise SourceError(
                    f"{self._name}: more classes than the limit of {limits.MAX_STRUCTS:,}"
                )
        return self._class_names[cls]

    def _remark(self, cls: Class, text: str) -> None:
        self._remarks.append(f"{cls.qualified_name}: {text} ({cls.place})")

    def _struct(self, cls: Class) -> StructSpec:
        declared, tag = self._declarations.of(cls), self._declarations.tag(cls)
        if tag is not None and not is_choice(tag):
            raise SourceError(as_name(f"{cls.place}: a tag is an integer or a printable string"))
        is_map = declared.is_map
        return StructSpec(
            name=self._class_names[cls],
            layout="map" if is_map else "array" if tag is None else "tagged",
            fields=tuple(self._field(cls, slot, is_map) for slot in declared.slots.values()),
            tag=cast(Choice | None, tag),
            tag_field=str(declared.options["tag_field"]) if is_map and tag is not None else None,
            refuses_unknown=bool(declared.options.get("forbid_unknown_fields")),
            omits_defaults=is_map and bool(declared.options.get("omit_defaults")),
            direction=conventions.direction_of(cls.name),
        )

    def _with_reply(self, cls: Class, struct: StructSpec) -> StructSpec:
        name = conventions.reply_name(cls.name)
        reply = self._names.in_module(cls.outer, name) if name and cls.owner is None else None
        if isinstance(reply, Class) and self._declarations.has_fields(reply):
            return replace(struct, reply=self._class_names.get(reply))
        return struct

    def _field(self, cls: Class, slot: Slot, is_map: bool) -> FieldSpec:
        type_, unresolved = self._annotations.resolve(slot.annotation)
        spellings = tuple(map(as_name, unresolved))
        if spellings:
            self._remarks.append(
                f"{self._class_names[cls]}.{slot.attribute}: "
                f"cannot resolve {', '.join(spellings)}, so it is {type_} "
                f"({slot.annotation.scope.path}:{slot.annotation.line})"
            )
        name = slot.wire_name if is_map or self._declarations.is_wire(cls) else slot.attribute
        field = FieldSpec(name=name, type=type_, unresolved=spellings)
        given = slot.default or slot.factory
        if slot.may_be_absent or (given and self._names.resolve(given) == "msgspec.UNSET"):
            return replace(field, required=False, computed_default=UNSET)
        if given is None:
            return field
        try:
            value = self._constants.value(given) if slot.default else self._product(given)
            return replace(field, required=False, default=defaults.notation_of(value))
        except (NotConstantError, EncodeError):
            text = str(given) if slot.default else f"default_factory={given}"
            return replace(field, required=False, computed_default=as_name(text))

    def _product(self, factory: Expression) -> Any:
        meaning = self._names.resolve(factory)
        if isinstance(meaning, Expression) and isinstance(meaning.node, ast.Lambda):
            return self._constants.value(meaning.with_node(meaning.node.body))
        if meaning not in EMPTY_VALUES:
            raise NotConstantError
        return EMPTY_VALUES[meaning]
