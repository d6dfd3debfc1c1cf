"""A protocol that ts_wire knows only by the user's classes."""

from dataclasses import dataclass

import msgpack
import pytest

from tests.capture import builders as b
from tests.support import CAPTURES
from ts_wire import Wire
from ts_wire.capture import Capture, CapturedMessage, Timeline


@dataclass(slots=True, kw_only=True)
class Options(Wire, layout="map"):
    level: int = 0


@dataclass(slots=True, kw_only=True)
class Lookup(Wire):
    table: str
    key: str


@dataclass(slots=True, kw_only=True)
class Found(Wire, layout="map"):
    count: int
    options: Options | None = None


@dataclass(slots=True, kw_only=True)
class Tick(Wire, layout="tagged"):
    number: int


CLASSES = {cls.tag(): cls for cls in (Lookup, Found, Tick, Options)}
VALUES = [Lookup(table="t", key="k"), Found(count=2, options=Options(level=1)), Tick(number=3)]


@pytest.mark.parametrize("before", [[], [b""], [b"\1"], [b"\x09"], [b"news"]])
@pytest.mark.parametrize("socket_type", [b"PUSH", b"DEALER", b"PUB"])
def test_its_packets_are_shown_and_its_peers_may_hang_up(socket_type, before):
    sent = (b.framed(*before, value.encode()) for value in VALUES)
    segments = b.stream(1, 2, b.greeting(), b.ready(socket_type), *sent)
    last = segments[-1]
    segments.append(last._replace(seq=last.seq + len(last.data), flags=b.ACK | 1, data=b""))
    capture, timeline = Capture(b.pcap_of(segments), classes=CLASSES), Timeline(classes=CLASSES)
    assert [timeline.feed(message).value for message in capture] == VALUES
    assert timeline.findings(capture) == []


def test_a_broken_message_is_that_of_the_class_which_reads_furthest():
    broken = [["t", 5], {"count": "two"}, ["Tick", None]]
    messages = [CapturedMessage([msgpack.packb(each)]) for each in broken]
    findings = b.analyse(messages, classes=CLASSES)[1]
    places = [each.text.partition(":")[0] for each in findings]
    assert places == ["Lookup.key", "Found.count", "Tick.number"]


def test_the_engines_messages_are_still_read_beside_it():
    entries, findings = b.analyse(CAPTURES / "stock_engine.pcap", classes={"Tick": Tick})
    usual, usual_findings = b.analyse(CAPTURES / "stock_engine.pcap")
    assert (list(map(str, entries)), findings) == (list(map(str, usual)), usual_findings)
