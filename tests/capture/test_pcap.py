import gzip
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.capture import builders as b
from tests.capture.builders import FLUSH, FLUSHED, analyse, framed, frames_in, pcap_of, rules
from tests.support import CAPTURES
from ts_wire.capture import Capture, CaptureError
from ts_wire.capture.formats.zmtp import FRAME_HEADER, ZmtpReader

GATEWAY = b.segments_of("gateway.pcap")
STUCK = b.segments_of("stuck_weight_update.pcap")
EXPECTED = b.listed_frames("gateway.jsonl")
PUSHING = b.greeting() + b.ready(b"PUSH")


def in_pieces(segments, size):
    return [
        each._replace(seq=each.seq + at, data=each.data[at : at + size])
        for each in segments
        for at in range(0, len(each.data) or 1, size)
    ]


def without(segments, text, which=0):
    dropped = [each for each in segments if text in each.data][which]
    return [each for each in segments if each is not dropped]


@pytest.mark.parametrize("name", ["gateway", "large_image"])
def test_a_pcap_yields_the_messages_of_its_json_lines(name):
    def described(path):
        return [(list(m.frames), m.socket, m.sender, m.engine) for m in Capture(path)]

    assert frames_in(CAPTURES / f"{name}.pcap") == b.listed_frames(f"{name}.jsonl")
    assert described(CAPTURES / f"{name}.pcap") == described(CAPTURES / f"{name}.jsonl")


@pytest.mark.parametrize("link", b.LINKS)
@pytest.mark.parametrize(
    "network",
    [b.ipv4, b.ipv4_with_options, b.ipv6, b.ipv6_with_extension],
    ids=lambda f: f.__name__,
)
def test_link_and_network_layers(link, network):
    assert frames_in(pcap_of(GATEWAY, link, network)) == EXPECTED


@pytest.mark.parametrize(
    "data",
    [
        pcap_of(GATEWAY, order=">"),
        pcap_of(GATEWAY, ticks=10**9),
        pcap_of(GATEWAY, network=b.ipv4_offloaded),
        b.pcapng_of(GATEWAY),
        b.pcapng_of(GATEWAY[:70]) + b.pcapng_of(GATEWAY[70:]),
        gzip.compress(pcap_of(GATEWAY)),
    ],
    ids=["big-endian", "nanoseconds", "offload", "pcapng", "two sections", "gzip"],
)
def test_file_formats(data):
    times = [message.time for message in Capture(CAPTURES / "gateway.pcap")]
    assert frames_in(data) == EXPECTED
    assert [message.time for message in Capture(data)] == pytest.approx(times, abs=2e-6, rel=0)


@pytest.mark.parametrize("seed", range(6))
def test_split_repeated_overlapping_and_reordered_segments(seed):
    rng = random.Random(seed)
    pieces = in_pieces(GATEWAY, [1, 7, 40][seed % 3] if seed else 3)
    pieces += [each for each in in_pieces(GATEWAY, 23) if rng.random() < 0.3]
    pieces.sort(key=lambda each: (each.time, rng.random()))
    _, findings = analyse(pcap_of(pieces))
    assert frames_in(pcap_of(pieces)) == EXPECTED
    assert rules(findings, faults=False) == ["disconnected"]


@pytest.mark.parametrize("with_syn", [True, False])
def test_the_first_segments_of_a_stream_may_be_reordered_too(with_syn):
    segments = in_pieces(b.stream(1, 2, PUSHING + framed(FLUSHED) * 3), 20)[not with_syn :]
    capture = Capture(pcap_of(segments[::-1]))
    assert ([message.frames for message in capture], capture.findings) == ([[FLUSHED]] * 3, [])


def test_sequence_numbers_wrap():
    data = PUSHING + framed(FLUSHED) * 10
    segments = [each._replace(seq=each.seq - 300) for each in in_pieces(b.stream(1, 2, data), 20)]
    segments[9], segments[12] = segments[12], segments[9]
    assert frames_in(pcap_of(segments)) == [[FLUSHED]] * 10


def test_joining_at_any_packet_finds_every_later_message_and_blames_no_peer():
    whole = list(Capture(pcap_of(GATEWAY)))
    for start in range(0, len(GATEWAY), 5):
        entries, findings = analyse(pcap_of(GATEWAY[start:]))
        later = [m for m in whole if m.time >= GATEWAY[start].time]
        assert [(e.message.frames, e.message.socket) for e in entries] == [
            (m.frames, m.socket) for m in later
        ]
        assert set(rules(findings)) <= {"refusal", "engine-exit"}


@pytest.mark.parametrize("cut", [1, 2, 20, 300, 5000])
def test_joining_inside_a_message(cut):
    image = b.listed_frames("large_image.jsonl")[4]
    data = (framed(*image) + framed(b"\x02", FLUSH) + framed(*image))[cut:]
    capture = Capture(pcap_of(in_pieces(b.stream(1, 2, data), 1400)[1:]))
    assert [list(message.frames) for message in capture][-2:] == [[b"\x02", FLUSH], image]
    assert rules(capture.findings, faults=False) == ["joined-late"]


def test_a_gap_is_reported_and_later_messages_keep_their_order():
    entries, findings = analyse(pcap_of(without(STUCK, b"PauseSchedulerReqInput")))
    whole = frames_in(pcap_of(STUCK))
    assert [entry.message.frames for entry in entries] == whole[:3] + whole[4:]
    assert any(f.rule == "gap" and "1 gap: the capture lacks 33 bytes" in f.text for f in findings)
    assert rules(findings) == ["disagreement", "missing-replies"]


def test_a_lost_last_segment_shows_in_its_acknowledgement():
    _, findings = analyse(pcap_of(without(STUCK, b"DistributedReqOutput", -1)))
    assert "gap" in rules(findings, faults=False)


@pytest.mark.parametrize("snap", [40, 60, 96, 200])
@pytest.mark.parametrize("link", ["ethernet", "vlan"])
def test_a_snap_length_is_reported_and_cut_messages_are_dropped(snap, link):
    entries, findings = analyse(pcap_of(GATEWAY, link, snap=snap))
    assert "snap-length" in rules(findings, faults=False)
    assert all(list(entry.message.frames) in EXPECTED for entry in entries)
    assert "undecodable" not in rules(findings)


@pytest.mark.parametrize(
    ("segments", "name"),
    [
        (b.stream(1, 2, b.greeting(b"CURVE"), b.command(b"\x05HELLO" + bytes(194))), "CURVE"),
        (b.stream(1, 2, b"\x81" * 9, framed(b"\x07MESSAGE" + bytes(40)))[1:], "CURVE"),
        (b.stream(1, 443, b"\x16\x03\x01\x02\x00" + bytes(30)), "TLS"),
    ],
)
def test_encryption_is_reported(segments, name):
    entries, (finding,) = analyse(pcap_of(segments))
    assert (entries, finding.rule) == ([], "encrypted")
    assert name in finding.text


def test_unrelated_traffic_is_skipped_in_silence():
    noise = random.Random(0).randbytes(60_000)
    others = [
        *b.stream(1, 80, b"GET / HTTP/1.1\r\n\r\n" + framed(FLUSHED)),
        *b.stream(2, 443, b"\x16\x03\x01" + noise),
        *b.stream(3, 22, noise, noise)[1:],
    ]
    assert analyse(pcap_of(others + STUCK)) == analyse(pcap_of(STUCK))


@pytest.mark.parametrize("is_late", [False, True])
def test_zmtp_that_is_no_engines_is_counted(is_late):
    payloads = [b"\x82\xa1a\x01\xa1b\x02", pickle.dumps([1])] * 20
    other = b.stream(4, 9000, PUSHING, *map(framed, payloads))
    entries, findings = analyse(pcap_of((other[2:] if is_late else other) + STUCK))
    assert [entry.message.frames for entry in entries] == frames_in(pcap_of(STUCK))
    (text,) = [finding.text for finding in findings if finding.rule == "unread-traffic"]
    assert f":9000 has 40 ZMTP messages ({sum(map(len, payloads))} bytes)" in text


def test_garbage_and_pickles_on_our_sockets_are_shown():
    old = b"\x80\x04\x95" + bytes(8) + b"tokenspeed.runtime.engine.io_struct FlushCacheReqOutput."
    segments = [
        *b.stream(1, 9, PUSHING, framed(b"junk"), framed(FLUSHED)),
        *b.stream(2, 9, PUSHING, framed(b"\xc1"), time=2),
        *b.stream(3, 8, PUSHING, framed(old), time=3),
    ]
    assert frames_in(pcap_of(segments)) == [[b"junk"], [FLUSHED], [b"\xc1"], [old]]


def test_a_rank_that_never_speaks_is_counted_by_its_connection():
    segments = [
        *b.stream(1, 9, PUSHING),
        *b.stream(8, 5, PUSHING, framed(FLUSH), time=2),
        *b.stream(2, 9, PUSHING, framed(FLUSHED), time=3),
    ]
    _, (finding,) = analyse(pcap_of(segments))
    assert finding.text == "FlushCacheReqInput: 1 of 2 replies, none from engine 0"


def test_a_controllers_copies_of_a_request_are_one_call():
    hops = [b.stream(8, port, PUSHING, framed(FLUSH), time=port) for port in (1, 2, 3)]
    replies = [b.stream(port, 9, PUSHING, framed(FLUSHED), time=port) for port in (4, 5)]
    entries, findings = analyse(pcap_of([each for flow in hops + replies for each in flow]))
    assert ([entry.reply_to for entry in entries], findings) == ([None, None, None, 1, 1], [])


def test_a_port_can_be_used_again():
    again = [each._replace(seq=each.seq + 10**6) for each in b.stream(1, 2, PUSHING, framed(FLUSH))]
    assert frames_in(pcap_of(b.stream(1, 2, PUSHING, framed(FLUSH)) + again)) == [[FLUSH]] * 2


def test_broken_framing_is_a_fault_and_reading_goes_on():
    capture = Capture(pcap_of(b.stream(1, 2, PUSHING, framed(FLUSH), b"\xee" * 5, framed(FLUSH))))
    assert (len(list(capture)), rules(capture.findings)) == (2, ["unreadable"])


@pytest.mark.parametrize("data", [pcap_of(STUCK), b.pcapng_of(STUCK)], ids=["pcap", "pcapng"])
def test_a_file_that_is_cut_off_gives_what_it_has(data):
    whole = frames_in(data)
    for size in range(25, len(data), 301):
        found = frames_in(data[:size])
        assert found == whole[: len(found)]
    assert "cut-off" in rules(analyse(data[:-3])[1], faults=False)
    with pytest.raises(CaptureError, match="no pcap"):
        frames_in(data[:3], format="pcap")


@given(
    st.lists(st.lists(st.binary(max_size=300), min_size=1, max_size=3), max_size=5),
    st.integers(1, 400),
    st.integers(0, 1),
)
def test_zmtp_in_any_pieces_with_heartbeats(messages, size, minor):
    data = b.greeting(minor=minor) + b.ready(b"PUSH")
    data += b"".join(framed(*frames) + b.command(b"\x04PING\0\0") for frames in messages)
    reader = ZmtpReader(from_start=True)
    read = [each for at in range(0, len(data), size) for each in reader.feed(data[at : at + size])]
    assert (read, reader.properties) == (messages, {b"socket-type": b"PUSH"})


@pytest.mark.parametrize("size", [0, 255, 256, 70_000])
def test_the_declared_frame_header_agrees_with_the_one_read_by_hand(size):
    data = framed(b"x" * size)
    header, reader = FRAME_HEADER.parse(data), ZmtpReader(from_start=True)
    assert reader.feed(b.greeting() + data) == [[data[header.body : header.body + header.size]]]
    assert header.size == size
