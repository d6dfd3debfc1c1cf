"""Pastes that a logger, a terminal or a text decoder has changed."""

import base64
import json
import pprint
import textwrap

import pytest

import ts_wire
from tests.capture.builders import FLUSH, FLUSHED, analyse, frames_in, listed_frames, rules
from ts_wire.capture import Capture

REFUSAL = ts_wire.UpdateWeightFromDiskReqOutput(
    success=False, message="checkpoint shard 3 is missing on this node, so nothing was loaded"
).encode()
SPELLINGS = {
    "python": repr,
    "list": lambda data: str(list(data)),
    "hex": bytes.hex,
    "spaced hex": lambda data: data.hex(" "),
    "base64": lambda data: base64.b64encode(data).decode(),
}


def hard(text, width):
    return [text[at : at + width] for at in range(0, len(text), width)]


def at_spaces(text, width):
    return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=" " not in text[40:])


def go_quoted(data):
    def spelled(character):
        if "\udc80" <= character <= "\udcff" or character < " ":
            return f"\\x{ord(character) & 0xFF:02x}"
        return character if character.isprintable() else f"\\u{ord(character):04x}"

    return '"' + "".join(map(spelled, data.decode(errors="surrogateescape"))) + '"'


@pytest.mark.parametrize(
    "noise", [b"10%\b\b\b99%\r", b"caf\xe9", b"\xe9t\xe9", b"ok\x07\0", b"\x93ok\x94"]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_control_characters_and_stray_bytes_do_not_hide_a_log(noise, spelling):
    log = noise + f"\nERROR bad frame {SPELLINGS[spelling](FLUSHED)}\n".encode()
    assert frames_in(log) == [[FLUSHED]]
    assert frames_in(noise + b"\nINFO all is well here\n" * 3000 + log) == [[FLUSHED]]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("wrap", [hard, at_spaces])
@pytest.mark.parametrize("margin", ["{}", "\u258d {}", "> {}", "\u2502 {:<130} \u2502"])
def test_a_wrapped_message_is_joined_or_called_wrapped(spelling, wrap, margin):
    outcomes = []
    for width in range(60, 120, 7):
        lines = wrap(f"ERROR cannot decode {SPELLINGS[spelling](REFUSAL)}", width)
        text = "\n".join(map(margin.format, [*lines, "INFO it's over", f"next: {FLUSH!r}"]))
        entries, findings = analyse(text.encode())
        outcomes.append(([each.message.frames for each in entries], rules(findings)))
    joined, refused = ([[REFUSAL], [FLUSH]], []), ([[FLUSH]], ["lossy-paste"])
    assert [each for each in outcomes if each not in (joined, refused)] == []
    assert outcomes.count(joined) > len(outcomes) / 2


def test_a_last_line_that_is_full_of_escapes():
    data = ts_wire.PickleWrapper(data=bytes(range(128, 250))).encode()
    assert frames_in("\n".join(hard(repr(data), 290)).encode()) == [[data]]


def test_lines_that_do_not_join_blame_the_paste():
    first, _, last = hard(repr(REFUSAL), 45)
    entries, findings = analyse(f"{first}\n{last}".encode())
    assert (entries, rules(findings)) == ([], ["lossy-paste"])


def test_a_literal_that_a_logger_cut_off_says_so():
    entries, findings = analyse(f"{REFUSAL!r}"[:60].encode() + f"...\nit's {FLUSH!r}".encode())
    assert (entries[1].message.frames, rules(findings, faults=False)) == ([FLUSH], ["cut-off"])


def test_quoted_strings():
    data = ts_wire.AbortReq(rid="\xe9\u2028\n").encode()
    octal = '"' + "".join(f"\\{byte:03o}" for byte in data) + '"'
    for quoted in go_quoted(data), octal:
        line = f'E1031 client.go:21] "decode failed" payload={quoted} err="bad"'
        assert frames_in(line.encode()) == [[data]]
        assert frames_in(json.dumps({"msg": line}).encode()) == [[data]]
    frames = f"frames=[{go_quoted(bytes([2]))} {go_quoted(FLUSH)}]"
    assert frames_in(frames.encode()) == [[b"\x02", FLUSH]]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_bytes_that_went_through_a_text_decoder(encoding):
    text = REFUSAL.decode(encoding, errors="replace")
    pastes = [text, *(f"got {spell(text.encode())}" for spell in SPELLINGS.values())]
    if encoding == "utf-8":
        pastes += [f"got {text!r}", json.dumps({"payload": text}), text.encode().hex()]
    for paste in pastes:
        capture = Capture(paste.encode())
        assert (list(capture), rules(capture.findings)) == ([], ["lossy-paste"]), paste


@pytest.mark.parametrize(
    "frames", [[FLUSHED * 2], [b"\0\0", FLUSHED * 2], [bytearray(FLUSHED * 2)]]
)
def test_one_frame_with_two_messages_is_a_fault(frames):
    _, (finding,) = analyse(f"received {frames!r}".encode())
    assert "trailing bytes" in finding.text


@pytest.mark.parametrize("topic", [b"", b"kv", b"kv-events"])
def test_kv_events_keep_their_three_frames(topic):
    frames = [topic, (7).to_bytes(8, "big"), ts_wire.KVEventBatch(ts=1.5, events=[]).encode()]
    (message,) = Capture(f"got {frames!r}".encode())
    assert (message.frames, message.socket, message.engine) == (frames, "events", None)


@pytest.mark.parametrize("spelling", ["hex", "base64"])
def test_a_frame_on_each_line(spelling):
    image = listed_frames("large_image.jsonl")[4]
    messages = [[b"\x02", FLUSH], image, image[1:], [b"\x01", b"\x91\xa2r1"], [FLUSHED]]
    text = "\n".join(SPELLINGS[spelling](frame) for frames in messages for frame in frames)
    assert frames_in(text.encode()) == messages


def hexdump(data):
    rows = (f"{at:08x}  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16))
    return "\n".join([*rows, f"{len(data):08x}"])


@pytest.mark.parametrize(
    "prefix",
    [
        "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ",
        "2026-01-02T03:04:05.{}Z stderr F ",
        "engine-1  | [{}] ",
    ],
)
@pytest.mark.parametrize(
    ("record", "frames"),
    [
        (pprint.pformat(REFUSAL, width=50), [REFUSAL]),
        ("cannot decode " + pprint.pformat(REFUSAL, width=50), [REFUSAL]),
        (pprint.pformat([b"\2", FLUSH], width=20), [b"\2", FLUSH]),
        (pprint.pformat(list(REFUSAL)), [REFUSAL]),
        ("frames: " + json.dumps(list(REFUSAL), indent=4), [REFUSAL]),
        ("\n".join(hard(repr(REFUSAL), 70)), [REFUSAL]),
        (hexdump(REFUSAL), [REFUSAL]),
    ],
    ids=range(7),
)
def test_a_loggers_prefix_on_each_line_is_no_part_of_the_message(prefix, record, frames):
    lines = ["starting", *record.splitlines(), "and again", *record.splitlines(), "done"]
    text = "".join(f"{prefix.format(97 + number)}{line}\n" for number, line in enumerate(lines))
    entries, findings = analyse(text.encode())
    assert ([entry.message.frames for entry in entries], findings) == ([frames] * 2, [])


def test_a_word_processors_quotes_are_straightened():
    text = pprint.pformat(REFUSAL, width=50).replace("b'", "b\u2018").replace("'", "\u2019")
    assert frames_in(text.encode()) == [[REFUSAL]]
