"""Compressed input, and input past each limit. The limits are lowered, to keep this quick."""

import bz2
import gzip
import importlib
import io
import lzma
import struct
import sys

import pytest

from tests.capture import builders as b
from tests.capture.builders import FLUSH, FLUSHED, framed, frames_in, pcap_of, rules
from tests.cli.running import run
from tests.support import CAPTURES
from ts_wire.capture import Capture, CapturedMessage, CaptureError, RecordingWriter
from ts_wire.capture.formats import limits, raw
from ts_wire.capture.formats.pcap.rotation import JoinedFiles

zstd = importlib.import_module(
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
)
PCAP = (CAPTURES / "stuck_weight_update.pcap").read_bytes()
COMPRESSIONS = pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd], ids=lambda m: m.__name__)


class Endless(io.RawIOBase):
    def __init__(self, head, unit):
        self.head, self.unit, self.count = io.BytesIO(head), unit, 0

    def read(self, size):
        self.count += min(size, 4096)
        assert self.count < 1 << 21, "the reader does not stop"
        return self.head.read(size) or (self.unit * 4096)[: min(size, 4096)]


@COMPRESSIONS
def test_compressed_input_is_read_up_to_any_damage(module):
    data = module.compress(PCAP)
    assert frames_in(data) == frames_in(PCAP)
    assert frames_in(module.compress(FLUSH.hex().encode("utf-16"))) == [[FLUSH]]
    capture = Capture(data + data[:-9])
    assert [each.frames for each in capture] == frames_in(PCAP)
    assert "unreadable" in rules(capture.findings)


@pytest.mark.parametrize(("head", "name"), [(b"\x04\x22\x4d\x18", "lz4"), (b"PK\x03\x04", "zip")])
def test_other_compressions_are_named(head, name):
    with pytest.raises(CaptureError, match=f"compressed with {name}; expand it first"):
        frames_in(head + bytes(40))


def test_zstd_with_a_long_window_is_read():
    options = {zstd.CompressionParameter.window_log: 30}
    compressor = zstd.ZstdCompressor(options=options | {zstd.CompressionParameter.hash_log: 10})
    assert frames_in(compressor.compress(PCAP) + compressor.flush()) == frames_in(PCAP)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "EXPANSION_BYTES_BUT_ZEROS", 1 << 15)


def blank_message(size):
    return (b"\x91\xc6" + (size - 6).to_bytes(4, "big")).ljust(size, b"\0")


def dump_of(size, row=bytes(16)):
    head = b"\x91\xc6" + (size - 6).to_bytes(4, "big") + bytes(10)
    return f"00000000  {head.hex(' ')}\n00000010  {row.hex(' ')}\n*\n{size:08x}\n".encode()


@COMPRESSIONS
@pytest.mark.parametrize("bomb", [FLUSH * 20_000, b"\n" * 20_000, blank_message(1 << 21)], ids=len)
def test_a_bomb_is_refused_before_it_is_parsed(module, bomb, small_budget):
    capture = Capture(module.compress(bomb))
    assert (list(capture), rules(capture.findings)) == ([], ["limit"])


@COMPRESSIONS
def test_what_is_within_the_budget_is_read(module, small_budget):
    assert frames_in(module.compress(FLUSH * 1000)) == [[FLUSH]] * 1000
    for spell in bytes, lambda data: data.hex().encode():
        assert frames_in(module.compress(spell(blank_message(1 << 18)))) == [
            [blank_message(1 << 18)]
        ]


@pytest.mark.parametrize(
    ("data", "read", "is_refused"),
    [
        (dump_of(1 << 17) * 4, 4, False),
        (dump_of(1 << 17) * 50, 4, True),
        (dump_of(1 << 17, b"\x90" * 16), 0, True),
        (dump_of(0xF0000000), 0, True),
        # Each dump is less than 100 times its text, which is less than 100 times what is stored.
        (dump_of(1 << 13) * 200, 200, False),
        (gzip.compress(dump_of(1 << 13) * 200, 1), 0, True),
    ],
    ids=range(6),
)
def test_dumps_and_compression_share_one_budget(data, read, is_refused, small_budget):
    capture = Capture(data)
    assert (len(list(capture)), rules(capture.findings)) == (read, ["limit"] * is_refused)


def test_rotated_files_share_one_budget(tmp_path, small_budget):
    (tmp_path / "part").write_bytes(gzip.compress(bytes(1 << 19)))
    with JoinedFiles([tmp_path / "part"] * 3) as joined, pytest.raises(limits.PastLimitError):
        joined.readall()


def test_zeros_in_a_stream_are_damage_and_not_messages():
    data = b.greeting() + framed(FLUSH) + bytes(3000) + framed(FLUSH)
    for capture in (
        Capture(data),
        Capture(pcap_of(b.stream(1, 2, data[:88], data[88:3088], data[3088:]))),
    ):
        assert ([m.frames for m in capture], rules(capture.findings)) == (
            [[FLUSH]] * 2,
            ["unreadable"],
        )


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        (b"", b"\0"),
        (b"\x92\xc6\x7f\xff\xff\xff", b"\0"),
        (b"", b"x"),
        (b'{"frames": ["', b"0"),
        (b'{"frames": [\n', b'"0",\n\n\n\n'),
        (b"", b"000\n"),
        (b"00000000: 94b3\n", b"00000010: 94b3 \n"),
        (b"frame: [\n", b"14,\n"),
    ],
)
def test_endless_input_ends_in_a_fault(head, unit, monkeypatch):
    monkeypatch.setattr(limits, "UNFRAMED_BYTES", 1 << 17)
    monkeypatch.setattr(limits, "VALUE_LINES", 100)
    capture = Capture(Endless(head, unit))
    assert (list(capture), rules(capture.findings)) == ([], ["limit"])


@pytest.mark.parametrize("frames", [[FLUSH, bytes(2000)], [FLUSH, *[b"x" * 300] * 4]])
def test_a_message_past_the_limit_is_skipped(frames, monkeypatch):
    recording, sent = io.BytesIO(), [[FLUSH], frames, [FLUSH]]
    writer = RecordingWriter(recording)
    for each in sent:
        writer.write(CapturedMessage(each))
    data = b.greeting() + b"".join(framed(*each) for each in sent)
    packets = pcap_of(b.stream(1, 2, *(data[at : at + 500] for at in range(0, len(data), 500))))
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1000)
    for capture in Capture(recording.getvalue()), Capture(packets):
        assert ([m.frames for m in capture], rules(capture.findings)) == ([[FLUSH]] * 2, ["limit"])


def test_a_record_of_a_terabyte_is_a_fault():
    capture = Capture(b"\x89TSWIRE\n\1\0" + struct.pack("<QI", 1 << 40, 0) + bytes(5000))
    assert list(capture) == []
    assert ["past the limit" in each.text and each.is_fault for each in capture.findings] == [True]


@pytest.mark.parametrize("field", [b"\xc6\x7f\xff\xff\xff", b"\xdd\x00\x40\x00\x00"])
def test_messages_that_announce_too_much_cost_linear_work(field, monkeypatch):
    read, end_of_value = [], raw._end_of_value

    def counting(data, start, stop):
        end, reached = end_of_value(data, start, stop)
        read.append(reached - start)
        return end, reached

    monkeypatch.setattr(raw, "_end_of_value", counting)
    monkeypatch.setattr(raw, "_WASTE_BYTES", 0)
    data = (FLUSHED[:-3] + field) * 3000 + FLUSHED
    capture = Capture(data)
    messages = list(capture)
    assert sum(read) < 10 * len(data)
    assert (len(messages), messages[-1].frames) == (limits.BROKEN_MESSAGES + 1, [FLUSHED])
    assert rules(capture.findings) == ["limit"]


def test_running_out_of_memory_is_one_line(monkeypatch):
    def exhausted(self):
        raise MemoryError

    monkeypatch.setattr(Capture, "__iter__", exhausted)
    status, _, error = run("inspect", FLUSH.hex())
    assert (status, error.count("\n"), "out of memory" in error) == (2, 1, True)
