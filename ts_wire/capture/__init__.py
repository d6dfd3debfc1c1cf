"""Reads captures, recordings and pasted text, and finds the faults of the conversation."""

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.conversation.records import CallRecord, RequestRecord, Stall, StateRecord
from ts_wire.capture.conversation.stats import RequestStats
from ts_wire.capture.conversation.timeline import Timeline
from ts_wire.capture.findings import Finding
from ts_wire.capture.formats.recording import RecordingWriter
from ts_wire.capture.formats.sources import Capture
from ts_wire.capture.message import CapturedMessage, CaptureError

__all__ = [
    "CallRecord",
    "Capture",
    "CaptureError",
    "CapturedMessage",
    "Entry",
    "Finding",
    "RecordingWriter",
    "RequestRecord",
    "RequestStats",
    "Stall",
    "StateRecord",
    "Timeline",
]
