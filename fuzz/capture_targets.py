"""Targets for the inspector's readers, each taken through to the text that a user would see."""

import base64
import gzip
import io
import json
import pprint
import struct
import textwrap
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from unittest import mock

from fuzz.codec_targets import SEPARATOR
from ts_wire import AbortReq, ReadyMessage, SamplingParams, Wire
from ts_wire.capture import Capture, CapturedMessage, CaptureError, Entry, RecordingWriter, Timeline
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.display.notation import entry_to_json
from ts_wire.capture.formats import limits
from ts_wire.capture.formats.pcap.tcp import SEQ_MASK, Reassembler
from ts_wire.capture.formats.recording import MAGIC
from ts_wire.capture.formats.recording.layout import HEADER
from ts_wire.capture.formats.zmtp import ZmtpReader
from ts_wire.capture.message import Sender, Socket
from ts_wire.capture.redaction.redactor import Redactor
from ts_wire.cli.tree import message_lines

CAPTURES = Path(__file__).parent.parent / "tests/data/captures"
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
_CATALOG = Catalog(None)
_TREES_SHOWN = 2
_NEXT_MESSAGE = b"NEXT"
_ROLES: list[tuple[Socket | None, Sender | None]] = [
    *(("input", "frontend"), ("input", "engine"), ("output", "engine"), ("events", "engine")),
    (None, None),
]
# Classes of each layout that no dialect tells as its own.
_OWN_CLASSES: dict[str, type[Wire]] = {
    cls.tag(): cls for cls in (SamplingParams, ReadyMessage, AbortReq)
}


# A few bytes may stand for the whole limit, and printing that many takes longer than an input may.
@mock.patch.multiple(limits, EXPANSION_BYTES=1 << 16, EXPANSION_BYTES_BUT_ZEROS=1 << 12)
def _inspect(data: bytes, format: str | None = None) -> None:
    capture, timeline = Capture(data, format=format), Timeline()
    shown: list[str] = []
    try:
        for number, message in enumerate(capture):
            shown += _shown(timeline.feed(message), len(data) if number < _TREES_SHOWN else None)
    except CaptureError as error:
        shown.append(str(error))
    _check_printable([*shown, *map(str, timeline.findings(capture))])


def _shown(entry: Entry, tree_style: int | None) -> Iterator[str]:
    yield str(entry)
    json.dumps(entry_to_json(entry), allow_nan=False)
    if tree_style is not None:
        for line in message_lines(entry, _CATALOG, tree_style % 4 > 1, tree_style % 2 > 0):
            yield from (text for text, _ in line)


def _check_printable(shown: list[str]) -> None:
    assert all(map(str.isprintable, shown)), "text from the wire reached the terminal unescaped"


def dialects(data: bytes) -> None:
    """Messages, each a byte for its socket and then its frames, are shown, judged and redacted."""
    classes = _OWN_CLASSES if len(data) % 8 == 0 else None
    timeline, redactor = Timeline(classes=classes), Redactor(classes)
    shown: list[str] = []
    for time, part in enumerate(filter(None, data.split(_NEXT_MESSAGE))):
        socket, sender = _ROLES[part[0] % len(_ROLES)]
        message = CapturedMessage(part[1:].split(SEPARATOR), time, socket, sender)
        shown += _shown(timeline.feed(message), len(data))
        assert len(redactor.message(message).frames) == len(message.frames)
    _check_printable([*shown, *map(str, timeline.findings())])


def dialects_seeds() -> Iterator[bytes]:
    for path in [CAPTURES / "vllm.pcap", *sorted((CAPTURES.parent / "dialects").glob("*.jsonl"))]:
        parts = [
            bytes([_ROLES.index((each.socket, each.sender))]) + SEPARATOR.join(each.frames)
            for each in Capture(path)
            if (each.socket, each.sender) in _ROLES
        ]
        for start in range(0, len(parts), 2):
            yield _NEXT_MESSAGE.join(parts[start : start + 4])


def text(data: bytes) -> None:
    choice = data[0] if data else 255
    _inspect(data[1:], Capture.FORMATS[choice] if choice < len(Capture.FORMATS) else None)


def text_seeds() -> Iterator[bytes]:
    for line in (CAPTURES / "gateway.jsonl").read_text().splitlines()[::4]:
        frames = [bytes.fromhex(frame) for frame in json.loads(line)["frames"]]
        payload = max(frames, key=len)[:300]
        rows = [(at, payload[at : at + 16]) for at in range(0, len(payload), 16)]
        forms = [
            line,
            json.dumps(entry_to_json(Timeline().feed(next(iter(Capture(line.encode())))))),
            payload.hex(),
            payload.hex(":").upper(),
            base64.b64encode(payload).decode(),
            f"[12:00:01] ERROR cannot decode {frames!r}: see above",
            str(list(payload)),
            textwrap.indent(pprint.pformat(frames)[:900], "ERROR 12:00:01 [core.py:9] "),
            "\n".join(textwrap.wrap(f"cannot decode {payload!r}", 70, subsequent_indent="> ")),
            "\n".join(frame[:300].hex() for frame in frames),
            "{" + ", ".join(map(hex, payload)) + "};",
            "".join(f"{at:08x}: {row.hex(' ', -2):<39}  ....\n" for at, row in rows),
            "".join(f"{at:08x}  {row.hex(' '):<48}  |....|\n" for at, row in rows)
            + "*\n00000400\n",
            "".join(f"{at:07o} {' '.join(f'{byte:03o}' for byte in row)}\n" for at, row in rows),
        ]
        yield from (b"\xff" + form.encode() for form in forms if len(form) < 3000)
        yield b"\xff" + payload * 2
        yield b"\xff" + (payload.hex() + "\r\n").encode("utf-16")
    for path in sorted(CAPTURES.glob("*.strace")):
        calls = [line for line in path.read_bytes().splitlines(keepends=True) if len(line) < 900]
        yield b"\xff" + b"".join(calls[:4])
    yield b"\xff" + gzip.compress(payload, mtime=0)


def recording(data: bytes) -> None:
    _inspect(HEADER + data, "recording")
    _inspect(MAGIC + b"\x01\x00" + data, "recording")
    # No mutation gets past a checksum, so the input is also taken as bodies that deserve one.
    bodies = data.split(SEPARATOR)
    records = (struct.pack("<QI", len(body), zlib.crc32(body)) + body for body in bodies)
    _inspect(HEADER + b"".join(records), "recording")


def recording_seeds() -> Iterator[bytes]:
    for path in sorted(CAPTURES.iterdir()):
        records = []
        for message in Capture(path) if path.suffix != ".md" else ():
            file = io.BytesIO()
            RecordingWriter(file).write(message)
            records.append(file.getvalue().removeprefix(HEADER))
        for start in range(0, len(records), 3):
            some = [record for record in records[start : start + 5] if len(record) < 1000]
            yield b"".join(some)
            yield SEPARATOR.join(record[12:] for record in some)


def streams(data: bytes) -> None:
    """TCP reassembly and ZMTP: however a stream is cut and shuffled, it reads the same."""
    script, _, stream = data.partition(SEPARATOR)
    first_seq = SEQ_MASK - len(stream) // 2  # so that the numbers wrap around
    spans = [(start * len(stream) // 256, size) for start, size in pairwise(script)]
    reassembler, pieces = Reassembler(first_seq), []
    for start, size in [*spans, (0, len(stream))]:
        seq = (first_seq + start) & SEQ_MASK
        pieces += list(reassembler.add(seq, None, stream[start : start + size], 0))
    assert b"".join(piece.data for piece in pieces) == stream
    assert not any(piece.lost for piece in reassembler.give_up())
    for from_start in True, False:
        whole, split = ZmtpReader(from_start), ZmtpReader(from_start)
        expected = whole.feed(stream)
        messages = [message for piece in pieces for message in split.feed(piece.data)]
        # Where the framing is lost, how it is found again depends on how much is in view.
        if whole.is_greeted and not whole.broken_frames:
            assert messages == expected


def streams_seeds() -> Iterator[bytes]:
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER\x08Identity\0\0\0\x02\1\0"
    for message in list(Capture(CAPTURES / "gateway.jsonl"))[::3]:
        stream = bytes([4, len(ready)]) + ready
        for left, frame in reversed(list(enumerate(reversed(message.frames)))):
            is_long = len(frame) > 255
            size = len(frame).to_bytes(8 if is_long else 1, "big")
            stream += bytes([bool(left) + 2 * is_long]) + size + frame
        yield b"\x80\x40\x10\x05\xf0" + SEPARATOR + _GREETING + stream
        yield b"\x00\x09" + SEPARATOR + stream[20:] * 2


def pcap(data: bytes) -> None:
    _inspect(data, "pcap")


def pcap_seeds() -> Iterator[bytes]:
    import dpkt

    for path in sorted(CAPTURES.glob("*.pcap")):
        reader = dpkt.pcap.Reader(io.BytesIO(path.read_bytes()))
        packets = [packet for packet in reader if len(packet[1]) < 1500]
        for start in range(0, len(packets), 12):
            for module in dpkt.pcap, dpkt.pcapng:
                file = io.BytesIO()
                writer = module.Writer(file, snaplen=65535, linktype=reader.datalink())
                for time, packet in packets[start : start + 24]:
                    writer.writepkt(packet, time)
                yield file.getvalue()
