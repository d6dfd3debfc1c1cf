"""Remarks on what a newer peer sends beyond the fields that we know."""

from collections.abc import Iterator
from typing import Any

from ts_wire.capture.dialects import fields
from ts_wire.capture.dialects.dialect import Dialect
from ts_wire.codec.plan import Node
from ts_wire.observer.findings import Findings, Moment
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import value_text


class NewerFields:
    """Remarks on fields that we do not know, once for each struct that has them."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._reported: set[type | str] = set()
        self._nested: dict[type, list[str]] = {}

    def nested_in(self, cls: type) -> list[str]:
        """Return the attributes that may hold structs."""
        nested = self._nested.get(cls)
        if nested is None:
            nested = [each.attribute for each in fields.fields_of(cls) if _holds_struct(each.node)]
            self._nested[cls] = nested
        return nested

    def check(self, value: Any, at: Moment, dialect: Dialect) -> None:
        if isinstance(value, Wire):
            if value.unknown_fields is not None and type(value) not in self._reported:
                self._reported.add(type(value))
                self._remark(value, at, dialect)
            for attribute in self.nested_in(type(value)):
                if (nested := getattr(value, attribute)) is not None:
                    self.check(nested, at, dialect)
        elif isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self.check(item, at, dialect)

    def _remark(self, value: Wire, at: Moment, dialect: Dialect) -> None:
        if dialect.expects_unknown_fields(value):
            return
        if (remark := dialect.remark_on_unknown_fields(value)) is None:
            text = f"a newer peer: {value.tag()} has {' and '.join(_extras(value))}"
            self._findings.about(at, "newer-peer", text, is_fault=False)
        elif dialect.name not in self._reported:
            self._reported.add(dialect.name)
            self._findings.about(at, *remark)


def _holds_struct(node: Node) -> bool:
    return bool(node.declarations) or any(map(_holds_struct, node.items))


def _extras(value: Wire) -> Iterator[str]:
    unknown = value.unknown_fields
    assert unknown is not None
    if unknown.trailing:
        count = counted(len(unknown.trailing), "unknown field")
        yield f"{count} at its end, {value_text(unknown.trailing)}"
    if unknown.named:
        yield f"the unknown fields {value_text(list(unknown.named))}"
    if unknown.frames:
        yield f"{counted(len(unknown.frames), 'frame')} that no known field names"
