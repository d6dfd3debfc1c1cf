"""Packet captures as real networks and tools make them: translated, tunnelled and rotated."""

import gzip
import random
import struct

import dpkt
import pytest

import ts_wire
from tests.capture import builders as b
from tests.capture.builders import FLUSH, FLUSHED, analyse, framed, frames_in, pcap_of, rules
from tests.cli.running import run
from tests.support import CAPTURES
from ts_wire.capture import Capture
from ts_wire.capture.formats.pcap import reader

STUCK = b.segments_of("stuck_weight_update.pcap")
GATEWAY = b.segments_of("gateway.pcap")
PUSHING = b.greeting() + b.ready(b"PUSH")
HEADER = pcap_of([])


def described(source):
    capture = Capture(source)
    return [(m, m.address, list(m.changes)) for m in capture], capture.findings


def between(first, second):
    """Give the end with the lower port the first address, and the other end the second."""

    def network(tcp):
        hosts = [bytes([10, 0, 0, each]) for each in (first, second)]
        source, target = hosts if tcp.sport < tcp.dport else hosts[::-1]
        return 0x800, bytes(dpkt.ip.IP(src=source, dst=target, p=6, data=tcp))

    return network


@pytest.mark.parametrize("hosts", [(3, 2), (1, 4), (3, 4)], ids=["one", "the other", "both"])
@pytest.mark.parametrize("skipped", [0, 100, 101])
def test_a_packet_before_and_after_translation_counts_once(hosts, skipped):
    copies = [
        pcap_of([segment], network=network).removeprefix(HEADER)
        for segment in STUCK
        for network in (between(1, 2), between(*hosts))
    ]
    assert frames_in(HEADER + b"".join(copies[skipped:])) == frames_in(
        pcap_of(STUCK[skipped // 2 :])
    )


def test_two_hosts_that_send_the_same_are_two_flows():
    parts = [
        pcap_of(b.stream(40000 + host, 9, PUSHING, framed(FLUSHED)), network=between(1, host))
        for host in (2, 3)
    ]
    assert frames_in(b"".join(parts)) == [[FLUSHED]] * 2


def ethernet(packet):
    return bytes(12) + b"\x08\x00" + packet


def udp(port, payload):
    return 17, struct.pack("!HHHH", 50000, port, 8 + len(payload), 0) + payload


TUNNELS = {
    "vxlan": lambda inner: udp(4789, b"\x08\0\0\0\0\0\x2a\0" + ethernet(inner)),
    "vxlan on another port": lambda inner: udp(8472, b"\x08\0\0\0\0\0\x01\0" + ethernet(inner)),
    "geneve": lambda inner: udp(6081, b"\x01\0\x65\x58\0\0\x01\0" + bytes(4) + ethernet(inner)),
    "gre": lambda inner: (47, b"\0\0\x08\0" + inner),
    "gre with a key": lambda inner: (47, b"\x20\0\x65\x58\0\0\0\x07" + ethernet(inner)),
    "ip in ip": lambda inner: (4, inner),
}


@pytest.mark.parametrize("tunnel", TUNNELS)
@pytest.mark.parametrize("outside", ["ipv4", "vlan", "ipv6"])
def test_tunnels(tunnel, outside):
    def network(tcp):
        protocol, payload = TUNNELS[tunnel](b.ipv4(tcp)[1])
        if outside == "ipv6":
            return 0x86DD, struct.pack("!IHBB32x", 6 << 28, len(payload), protocol, 64) + payload
        return 0x800, struct.pack("!BxH5xB10x", 0x45, 20 + len(payload), protocol) + payload

    link = "vlan" if outside == "vlan" else "ethernet"
    assert described(pcap_of(STUCK, link, network)) == described(pcap_of(STUCK))


@pytest.mark.parametrize(
    ("bound", "connecting", "cause"),
    [
        (b"PUSH", b"PUSH", "swapped"),
        (b"PULL", b"DEALER", "swapped"),
        (b"ROUTER", b"PUSH", "swapped"),
        (b"ROUTER", b"SUB", "wrong address"),
        (b"ROUTER", b"DEALER", None),
    ],
)
def test_socket_types_that_clash_are_one_fault(bound, connecting, cause):
    segments = []
    for port in 1, 2, 3:
        syn, *accepted = b.stream(9, port, b.greeting() + b.ready(bound))
        segments += b.stream(port, 9, b.greeting() + b.ready(connecting))
        segments += [syn._replace(flags=b.SYN | b.ACK), *accepted]
    texts = [each.text for each in analyse(pcap_of(segments))[1] if each.rule == "socket-types"]
    assert len(texts) == (0 if cause is None else 1)
    assert all(f"{bound.decode()} socket at 127.0.0.1:9" in t and cause in t for t in texts)


def test_an_older_zmtp_is_reported():
    _, findings = analyse(pcap_of(b.stream(1, 2, b"\xff" + bytes(8) + b"\x7f\x01\x08\0\0")))
    assert rules(findings, faults=False) == ["unread-traffic"]


def test_connections_tell_when_they_open_lose_bytes_and_close():
    *sent, last = b.stream(1, 9, PUSHING, *[framed(FLUSHED)] * 4)
    del sent[3]
    hang_up = last._replace(flags=b.ACK | dpkt.tcp.TH_FIN)
    capture = Capture(pcap_of([*b.stream(2, 9, PUSHING), *sent, hang_up]))
    changes = [change for message in capture for change in message.changes]
    changes += capture._coverage.last_changes
    assert {(each.address, each.socket) for each in changes} == {("127.0.0.1:9", "output")}
    assert sorted((each.peer[-1], each.engine, each.kind) for each in changes) == [
        ("1", 1, "closed"),
        ("1", 1, "gap"),
        ("1", 1, "opened"),
        ("2", 0, "opened"),
    ]


def test_kv_events_are_joined_at_their_topic():
    batch = ts_wire.KVEventBatch(ts=1.5, events=[]).encode()
    events = [[b"kv", number.to_bytes(8, "big"), batch] for number in range(3)]
    data = b"".join(framed(*frames) for frames in events)
    capture = Capture(pcap_of(b.stream(9, 1, data[len(framed(*events[0])) - 3 :])[1:]))
    assert [(m.frames, m.socket, m.address) for m in capture] == [
        (frames, "events", "127.0.0.1:9") for frames in events[1:]
    ]


@pytest.mark.parametrize(
    ("write", "size"),
    [(pcap_of, 2), (b.pcapng_of, 40), (lambda part: gzip.compress(pcap_of(part)), 70)],
    ids=["pcap", "pcapng", "gzip"],
)
def test_rotated_files_are_one_conversation_in_any_order(write, size, tmp_path):
    paths = [tmp_path / f"run.pcap{at or ''}" for at in range(0, len(GATEWAY), size)]
    for number, path in enumerate(paths):
        path.write_bytes(write(GATEWAY[number * size :][:size]))
    random.Random(0).shuffle(paths)
    joined, whole = run("inspect", *paths), run("inspect", CAPTURES / "gateway.pcap")
    assert len(joined.out.splitlines()) == len(whole.out.splitlines())
    assert joined.out.split("\n\n")[-1] == whole.out.split("\n\n")[-1]


def test_separate_captures_stay_apart(tmp_path):
    later = [each._replace(time=each.time + 100) for each in STUCK]
    for number, segments in enumerate([STUCK, STUCK, later]):
        (tmp_path / f"run{number}.pcap").write_bytes(pcap_of(segments))
    assert run("inspect", *tmp_path.iterdir()).out.count("==>") == 3


@pytest.mark.parametrize("seed", range(40))
def test_the_native_loop_changes_no_result(seed, monkeypatch):
    pytest.importorskip("ts_wire.capture.formats.pcap.plain_packets")
    rng = random.Random(seed)
    pieces = [framed(b"\x02", FLUSH) * rng.randrange(1, 4), framed(FLUSH, bytes(300))] * 8
    cut = rng.randrange(1, 300)
    segments = [*STUCK, *b.stream(1, 2, PUSHING, *(p for x in pieces for p in (x[:cut], x[cut:])))]
    link, network = rng.choice(list(b.LINKS)), rng.choice([b.ipv4, b.ipv6, b.ipv4_offloaded])
    data = bytearray(pcap_of(segments, link, network) if seed % 4 else b.pcapng_of(segments))
    for _ in range(seed // 4):
        data[rng.randrange(100, len(data))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
    native = described(bytes(data))
    monkeypatch.setattr(reader, "skimmer_for", lambda *_: None)
    assert native == described(bytes(data))
