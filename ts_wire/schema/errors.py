"""Why a description could not be had."""

from ts_wire.errors import WireError


class SchemaError(WireError):
    """A schema file is unreadable, malformed, past a limit or of a newer format.

    `path` holds the JSON keys and indexes that lead to the fault.
    """


class SourceError(SchemaError):
    """An engine's source cannot be found or parsed, is past a limit, or declares no struct."""
