import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.capture.builders import FLUSH, FLUSHED, rules
from tests.support import CAPTURES
from ts_wire.capture import Capture, CapturedMessage, CaptureError, RecordingWriter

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
