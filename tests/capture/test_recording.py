import io
import os
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.capture.builders import FLUSH, FLUSHED, rules
from tests.support import CAPTURES
from ts_wire import schema
from ts_wire.capture import Capture, CapturedMessage, CaptureError, RecordingWriter
from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.recording import write_coverage
from ts_wire.capture.formats.recording.flight import SMALLEST_LIMIT, FlightRecorder
from ts_wire.capture.message import ConnectionChange

MESSAGES = [
    CapturedMessage([b"\x02", FLUSH], 1.5, "input", "frontend", 1, "[::1]:5"),
    CapturedMessage([FLUSHED, b"", b"x" * 300], 2.25, "output", "engine"),
    CapturedMessage([b"junk"]),
]


def recorded(messages):
    file = io.BytesIO()
    with RecordingWriter(file) as writer:
        for message in messages:
            writer.write(message)
    return file.getvalue()


@given(
    st.lists(
        st.builds(
            CapturedMessage,
            st.lists(st.binary(), max_size=4),
            st.none() | st.floats(allow_nan=False, allow_infinity=False),
            st.sampled_from([None, "handshake", "input", "output"]),
            st.sampled_from([None, "frontend", "engine"]),
            st.none() | st.integers(0, 65535),
        )
    )
)
def test_round_trip(messages):
    assert list(Capture(recorded(messages))) == messages


def test_version_1_opens():
    fixture = CAPTURES / "version_1.tswire"
    assert list(Capture(fixture)) == list(Capture(CAPTURES / "stuck_weight_update.pcap"))


def test_each_message_is_on_disk_before_the_writer_closes(tmp_path):
    with RecordingWriter(tmp_path / "live") as writer:
        writer.write(MESSAGES[0])
        assert list(Capture(tmp_path / "live")) == MESSAGES[:1]


def test_a_crash_at_any_byte_keeps_every_whole_message():
    ends = [len(recorded(MESSAGES[:count])) for count in range(4)]
    for size in range(ends[0], ends[-1]):
        capture = Capture(recorded(MESSAGES)[:size])
        assert list(capture) == MESSAGES[: sum(end <= size for end in ends) - 1]
        assert [each.rule for each in capture.findings] == ["cut-off"] * (size not in ends)


@pytest.mark.parametrize("tail", [bytes(4096), b"\xff" * 40])
def test_a_tail_of_zeros_or_an_absurd_size_ends_the_recording(tail):
    capture = Capture(recorded(MESSAGES) + tail)
    assert (list(capture), rules(capture.findings, faults=False)) == (MESSAGES, ["cut-off"])


def test_a_damaged_record_is_a_fault_and_the_rest_is_read():
    capture = Capture(recorded(MESSAGES).replace(b"xxxx", b"xxyx", 1))
    assert (list(capture), rules(capture.findings)) == (MESSAGES[::2], ["unreadable"])


def in_version_1(messages):
    bodies = [
        struct.pack("<dBBiBI", 1.0, 0, 0, -1, 0, len(frames))
        + b"".join(struct.pack("<Q", len(frame)) for frame in frames)
        + b"".join(frames)
        for frames in (message.frames for message in messages)
    ]
    records = (struct.pack("<QI", len(body), zlib.crc32(body)) + body for body in bodies)
    return b"\x89TSWIRE\n\x01\x00" + b"".join(records)


@pytest.mark.parametrize("write", [recorded, in_version_1])
@pytest.mark.parametrize("damaged", range(3))
def test_any_flipped_bit_of_a_size_is_a_fault_and_costs_only_its_record(write, damaged):
    data, place = write(MESSAGES), len(write(MESSAGES[:damaged]))
    others = [list(each.frames) for each in MESSAGES if each is not MESSAGES[damaged]]
    for bit in range(64):
        flipped = bytearray(data)
        flipped[place + bit // 8] ^= 1 << bit % 8
        capture = Capture(bytes(flipped))
        assert [each.frames for each in capture] == others
        assert rules(capture.findings) == ["unreadable"], bit


def test_any_flipped_bit_leaves_the_later_records_and_tells_of_the_gap():
    data = recorded(MESSAGES)
    for at in range(len(recorded([])), len(recorded(MESSAGES[:1]))):
        capture = Capture(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        first, *_ = read = list(capture)
        assert (read, rules(capture.findings)) == (MESSAGES[1:], ["unreadable"])
        assert [change.kind for change in first.changes] == ["gap"]


def test_addresses_changes_and_findings_are_kept():
    opened = ConnectionChange("opened", 1.0, "output", "ipc:///out", "socket:7", 0, 42)
    message = CapturedMessage([FLUSHED], type_name="X", address="ipc:///out", changes=[opened])
    closed = opened._replace(kind="closed")
    coverage = Coverage(joined_late=True, engines=2, last_changes=[closed], end_time=9.5)
    for number in range(30):
        coverage.findings.remark("gap", f"gap {number}")
    file = io.BytesIO()
    writer = RecordingWriter(file)
    writer.write(message)
    write_coverage(writer, coverage)
    capture = Capture(file.getvalue())
    ((read,), found) = list(capture), capture._coverage
    assert (read, read.address, read.changes) == (message, "ipc:///out", [opened])
    assert capture.findings == coverage.findings.listed()
    assert (found.joined_late, found.engines, found.end_time) == (True, 2, 9.5)
    assert found.last_changes == [closed]


@pytest.mark.skipif(os.name != "posix", reason="permissions are POSIX's")
def test_only_the_owner_can_read_a_recording(tmp_path):
    (tmp_path / "old").touch(0o644)
    for name in "old", "new":
        RecordingWriter(tmp_path / name).close()
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_a_size_limit_keeps_the_latest_messages(tmp_path):
    path, sent = tmp_path / "flight", []
    recorder = FlightRecorder(str(path), SMALLEST_LIMIT)
    opened = ConnectionChange("opened", 0.0, "output", "ipc:///out", "socket:7", process=42)
    for number in range(600):
        changes = [] if sent else [opened]
        sent.append(CapturedMessage([bytes(number % 200)], float(number), changes=changes))
        recorder.write(sent[-1])
        assert path.stat().st_size <= SMALLEST_LIMIT
        assert number < 200 or path.stat().st_size > SMALLEST_LIMIT // 3
    capture = Capture(path)
    kept = list(capture)
    assert kept == sent[-len(kept) :]
    assert kept[0].changes == [opened._replace(kind="joined", time=None)]
    assert f"dropped the {len(sent) - len(kept)} messages" in capture.findings[0].text
    recorder.write(CapturedMessage([bytes(SMALLEST_LIMIT)]))
    recorder.close()
    assert list(capture)[-1] == sent[-1]
    assert "over half of the size limit" in capture.findings[-1].text
    assert (os.listdir(tmp_path), path.stat().st_mode & 0o777) == (["flight"], 0o600)


def test_a_newer_version_is_refused():
    with pytest.raises(CaptureError, match=r"version 3.*upgrade ts_wire"):
        list(Capture(recorded([])[:8] + b"\x03\x00"))


@pytest.mark.parametrize(
    "wrong",
    [{"socket": "in"}, {"engine": 2**40}, {"engine": -3}, {"time": "now"}, {"frames": ["text"]}],
)
def test_a_message_that_cannot_be_recorded_writes_nothing(wrong):
    file = io.BytesIO()
    with pytest.raises(CaptureError, match="cannot be recorded"):
        RecordingWriter(file).write(CapturedMessage(**{"frames": [b""], **wrong}))
    assert file.getvalue() == recorded([])


def test_each_address_keeps_its_schema_also_when_the_start_is_dropped(tmp_path):
    schemas = {"a": schema.revision("vllm-0.35.0"), "b": schema.current(), "c": None}
    messages = [
        CapturedMessage([bytes(20_000)], address=address, schema=schemas[address])
        for address in "abc" * 30
    ]
    flight = FlightRecorder(tmp_path / "run", 1 << 20)
    for message in messages:
        flight.write(message)
    flight.close()
    whole, latest = list(Capture(recorded(messages))), list(Capture(tmp_path / "run"))
    assert 3 < len(latest) < len(whole) == 90
    assert recorded(messages).count(b"EngineCoreEventType") == recorded(messages[:1]).count(
        b"EngineCoreEventType"
    )
    names = {"a": "vllm 0.35.0", "b": schema.current().name, "c": None}
    for message in whole + latest:
        assert (message.schema and message.schema.name) == names[message.address]
