"""Descriptions of the protocol: ours, an engine's or a file's, to compare and to build from."""

from ts_wire.schema.api import Schema, current, export, from_classes, load, loads, revision
from ts_wire.schema.comparison.findings import Finding
from ts_wire.schema.comparison.registration import compare_registration
from ts_wire.schema.comparison.structs import compare
from ts_wire.schema.errors import SchemaError, SourceError
from ts_wire.schema.file.shipped import REVISIONS

__all__ = [
    "REVISIONS",
    "Finding",
    "Schema",
    "SchemaError",
    "SourceError",
    "compare",
    "compare_registration",
    "current",
    "export",
    "from_classes",
    "load",
    "loads",
    "revision",
]
