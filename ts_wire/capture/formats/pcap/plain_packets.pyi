from collections.abc import Mapping, Sequence
from typing import Any

from ts_wire.capture.message import CapturedMessage

class PlainPackets:
    def __init__(
        self,
        flows: Mapping[Any, Any],
        messages: list[CapturedMessage],
        message_type: type[CapturedMessage],
    ) -> None: ...
    def in_pcap(self, data: bytes, at: int, ticks: float, link: tuple[int, int]) -> int: ...
    def in_pcapng(
        self,
        data: bytes,
        at: int,
        interfaces: Sequence[tuple[int, int, int]],
        links: Mapping[int, tuple[int, int]],
    ) -> int: ...
