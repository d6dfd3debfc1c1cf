"""Lets the native loop take runs of plain packets, before the packet readers look at them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ts_wire.capture.formats.pcap.segments import LINK_HEADERS
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec import backends


class _Idling(Protocol):
    is_idle: bool


class Skimmer:
    """Each method takes what it can from `at` on, and returns where the first packet left starts.

    Attributes:
        messages: Those of the packets taken. They come before any later packet's.
    """

    def __init__(self, flows: Mapping[Any, Any], sorter: _Idling) -> None:
        from ts_wire.capture.formats.pcap.plain_packets import PlainPackets

        self.messages: list[CapturedMessage] = []
        self._native, self._sorter = PlainPackets(flows, self.messages, CapturedMessage), sorter

    def in_pcap(self, data: bytes, at: int, ticks: float, link: int) -> int:
        if not self._sorter.is_idle or link not in LINK_HEADERS:
            return at
        return self._native.in_pcap(data, at, ticks, LINK_HEADERS[link])

    def in_pcapng(self, data: bytes, at: int, interfaces: Sequence[tuple[int, int, int]]) -> int:
        if not self._sorter.is_idle:
            return at
        return self._native.in_pcapng(data, at, interfaces, LINK_HEADERS)


def skimmer_for(flows: Mapping[Any, Any], sorter: _Idling) -> Skimmer | None:
    """Return None where the native loop is not built, or the Python back end is in use."""
    try:
        return Skimmer(flows, sorter) if backends.BACKEND == "native" else None
    except ImportError:
        return None
