"""Turns a batch's columns into rows and back. The native core has quicker twins of both functions.

A row is a dataclass with one field for each column. A column that is not in use travels empty, and
a *filler* says what the rows hold then.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Final

# As a filler: the column is always in use.
REQUIRED: Final = object()


class RowPlan:
    """A row class whose `__init__` only stores its fields, and a filler for each of them.

    Attributes:
        fillers: REQUIRED, `list` for a new empty list, or the value itself.
        native: The native core's compiled form, once it has one.
    """

    def __init__(
        self, cls: Any, fillers: dict[str, object], default: object, without: Sequence[str] = ()
    ) -> None:
        """A plan that is only for joining may do `without` fields that have no column."""
        self.cls = cls
        self.names = tuple(field.name for field in fields(cls) if field.name not in without)
        self.fillers = tuple(fillers.get(name, default) for name in self.names)
        self.native: object = None


def split_columns(plan: RowPlan, columns: Sequence[Sequence[Any] | None]) -> list[Any] | None:
    """Return a row for each entry of the first column, or None if a column is ragged."""
    if first_ragged(plan, columns) is not None:
        return None
    count = _size(columns[0])
    filled: list[Any] = [
        column if _size(column) else [_filling(filler) for _ in range(count)]
        for column, filler in zip(columns, plan.fillers, strict=True)
    ]
    return list(map(plan.cls, *filled))


def first_ragged(plan: RowPlan, columns: Sequence[Sequence[Any] | None]) -> int | None:
    """Return the position of the first column that is in use and not as long as column 0."""
    for position, (column, filler) in enumerate(zip(columns, plan.fillers, strict=True)):
        if _size(column) != _size(columns[0]) and (_size(column) or filler is REQUIRED):
            return position
    return None


def join_rows(plan: RowPlan, rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Return the columns by name.

    One that is not REQUIRED is empty if every row holds None. Otherwise its filler replaces None.
    """
    columns = {}
    for name, filler in zip(plan.names, plan.fillers, strict=True):
        column = [getattr(row, name) for row in rows]
        if filler is REQUIRED:
            columns[name] = column
        elif all(value is None for value in column):
            columns[name] = []
        else:
            columns[name] = [_filling(filler) if value is None else value for value in column]
    return columns


def _size(column: Sequence[Any] | None) -> int:
    return 0 if column is None else len(column)


def _filling(filler: object) -> object:
    return [] if filler is list else filler
