"""Builds and takes apart packet captures with dpkt, independently of the readers under test."""

import io
import struct
from typing import NamedTuple

import dpkt

import ts_wire
from tests.support import CAPTURES, from_hex, json_lines
from ts_wire.capture import Capture, CapturedMessage, Timeline

FLUSHED = ts_wire.FlushCacheReqOutput(success=True).encode()
FLUSH = ts_wire.FlushCacheReqInput().encode()
SYN, ACK = dpkt.tcp.TH_SYN, dpkt.tcp.TH_ACK


class Segment(NamedTuple):
    time: float
    source: int
    target: int
    seq: int
    ack: int
    flags: int
    data: bytes


def segments_of(name):
    with (CAPTURES / name).open("rb") as file:
        packets = [(t, dpkt.ethernet.Ethernet(raw).data.data) for t, raw in dpkt.pcap.Reader(file)]
    return [Segment(t, p.sport, p.dport, p.seq, p.ack, p.flags, p.data) for t, p in packets]


def ipv4(tcp, **options):
    host = bytes([127, 0, 0, 1])
    return 0x800, bytes(dpkt.ip.IP(src=host, dst=host, p=6, data=tcp, **options))


def ipv4_with_options(tcp):
    return ipv4(tcp, hl=6, opts=b"\x01\x01\x01\x00")


def ipv4_offloaded(tcp):
    kind, packet = ipv4(tcp)
    return kind, packet[:2] + b"\0\0" + packet[4:]


def ipv6(tcp, extension=b""):
    body, host = extension + bytes(tcp), bytes(15) + b"\x01"
    header = struct.pack("!IHBB", 6 << 28, len(body), 60 if extension else 6, 64)
    return 0x86DD, header + host + host + body


def ipv6_with_extension(tcp):
    return ipv6(tcp, b"\x06\x00\x01\x04\0\0\0\0")


LINKS = {
    "ethernet": (1, lambda kind: struct.pack("!12xH", kind)),
    "vlan": (1, lambda kind: struct.pack("!12xHHH", 0x8100, 7, kind)),
    "loopback": (0, lambda kind: struct.pack("<I", 2 if kind == 0x800 else 30)),
    "openbsd loopback": (108, lambda kind: struct.pack("!I", 2 if kind == 0x800 else 24)),
    "cooked v1": (113, lambda kind: struct.pack("!HHH8xH", 0, 772, 6, kind)),
    "cooked v2": (276, lambda kind: struct.pack("!H2xIHBB8x", kind, 1, 772, 0, 6)),
    "raw": (101, lambda kind: b""),
}


def packet_of(segment, link="ethernet", network=ipv4):
    _, source, target, seq, ack, flags, data = segment
    tcp = dpkt.tcp.TCP(sport=source, dport=target, seq=seq % 2**32, ack=ack % 2**32, flags=flags)
    tcp.data = data
    kind, packet = network(tcp)
    return LINKS[link][1](kind) + packet


def pcap_of(segments, link="ethernet", network=ipv4, snap=1 << 18, order="<", ticks=10**6):
    magic = 0xA1B2C3D4 if ticks == 10**6 else 0xA1B23C4D
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, snap, LINKS[link][0])]
    for segment in segments:
        packet = packet_of(segment, link, network)
        time = int(segment.time), round(segment.time % 1 * ticks)
        kept = packet[:snap]
        parts += [struct.pack(order + "IIII", *time, len(kept), len(packet)), kept]
    return b"".join(parts)


def pcapng_of(segments):
    file = io.BytesIO()
    writer = dpkt.pcapng.Writer(file, snaplen=1 << 18)
    for segment in segments:
        writer.writepkt(packet_of(segment), segment.time)
    return file.getvalue()


def greeting(mechanism=b"NULL", minor=1):
    return b"\xff" + bytes(8) + bytes([0x7F, 3, minor]) + mechanism.ljust(52, b"\0")


def command(body):
    return bytes([4, len(body)]) + body


def ready(socket_type):
    return command(b"\x05READY\x0bSocket-Type" + struct.pack("!I", len(socket_type)) + socket_type)


def framed(*frames):
    return b"".join(
        struct.pack("!BQ", 2 + (index < len(frames)), len(frame)) + frame
        if len(frame) > 255
        else bytes([index < len(frames), len(frame)]) + frame
        for index, frame in enumerate(frames, 1)
    )


def stream(source, target, *pieces, time=1.0):
    """One direction of a connection, from its SYN on."""
    segments, seq = [Segment(time, source, target, 99, 0, SYN, b"")], 100
    for index, piece in enumerate(pieces, 1):
        segments.append(Segment(time + index / 1000, source, target, seq, 0, ACK, piece))
        seq += len(piece)
    return segments


def frames_in(source, **options):
    return [list(message.frames) for message in Capture(source, **options)]


def listed_frames(name):
    return [from_hex(line["frames"]) for line in json_lines(CAPTURES / name)]


def analyse(source, **options):
    """Return the entries and findings of a capture, or of a list of messages."""
    capture = None if isinstance(source, list) else Capture(source)
    timeline = Timeline(**options)
    entries = [timeline.feed(message) for message in capture or source]
    return entries, timeline.findings(capture)


def rules(findings, faults=True):
    return [finding.rule for finding in findings if finding.is_fault == faults]


def sent(value, engine=None, time=None):
    """A request on the internal link, or on the gateway link if it goes to one engine."""
    is_addressed = engine is not None or isinstance(value, (ts_wire.ControlCall, ts_wire.Abort))
    if isinstance(value, bytes):
        frames = [value]
    else:
        frames = ts_wire.encode_request(value) if is_addressed else [value.encode()]
    return CapturedMessage(frames, time, "input", "frontend", engine)


def received(value, engine=None, time=None):
    payload = value if isinstance(value, bytes) else value.encode()
    return CapturedMessage([payload], time, "output", "engine", engine)


def request(rid, **fields):
    return ts_wire.TokenizedGenerateReqInput(
        rid=rid, **{"input_ids": [1, 2], "sampling_params": ts_wire.SamplingParams(), **fields}
    )


def batch(reasons, **columns):
    """`reasons` maps each request id to its finish reason."""
    count = len(reasons)
    usual = {
        "output_ids": [[7]] * count,
        **dict.fromkeys(["prompt_tokens", "completion_tokens", "cached_tokens"], [0] * count),
        **dict.fromkeys(["output_token_logprobs_val", "output_token_logprobs_idx"], [[]] * count),
    }
    return ts_wire.BatchTokenIDOutSlim(
        rids=list(reasons), finished_reasons=list(reasons.values()), **usual | columns
    )
