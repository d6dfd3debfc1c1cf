"""The recording format: a header, then checksummed records. docs/captures.md has the layout.

A record holds a message, or a note: what else its writer knew, such as that a connection closed.
"""

from ts_wire.capture.formats.recording.layout import MAGIC
from ts_wire.capture.formats.recording.reader import RECORDING
from ts_wire.capture.formats.recording.writer import RecordingWriter, open_private, write_coverage

__all__ = ["MAGIC", "RECORDING", "RecordingWriter", "open_private", "write_coverage"]
