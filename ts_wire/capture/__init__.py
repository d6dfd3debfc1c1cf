"""Reads captures, recordings and pasted text, and finds the faults of the conversation."""

from ts_wire.capture.formats.recording import RecordingWriter
from ts_wire.capture.formats.sources import Capture
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.frontends.stats import RequestStats
from ts_wire.capture.frontends.timeline import Timeline
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, RequestRecord, Stall, StateRecord
from ts_wire.observer.status import EngineCondition, Health

__all__ = [
    "CallRecord",
    "Capture",
    "CaptureError",
    "CapturedMessage",
    "EngineCondition",
    "Entry",
    "Finding",
    "Health",
    "RecordingWriter",
    "RequestRecord",
    "RequestStats",
    "Stall",
    "StateRecord",
    "Timeline",
]
