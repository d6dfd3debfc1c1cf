"""Reads captures, recordings and pasted text, and finds the faults of the conversation."""

from ts_wire.capture.entry import Entry
from ts_wire.capture.findings import Finding
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.capture.recording import RecordingWriter
from ts_wire.capture.sources import Capture
from ts_wire.capture.timeline import Timeline

__all__ = [
    "Capture",
    "CaptureError",
    "CapturedMessage",
    "Entry",
    "Finding",
    "RecordingWriter",
    "Timeline",
]
