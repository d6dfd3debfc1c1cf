"""Descriptions of the protocol: ours, an engine's or a file's, to compare and to build from."""

from ts_wire.schema.comparison import compare
from ts_wire.schema.describe import current
from ts_wire.schema.errors import SchemaError, SourceError
from ts_wire.schema.findings import Finding
from ts_wire.schema.model import Schema
from ts_wire.schema.reader import load, loads
from ts_wire.schema.registration import compare_registration
from ts_wire.schema.shipped import REVISIONS, revision
from ts_wire.schema.source.exporter import export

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
    "load",
    "loads",
    "revision",
]
