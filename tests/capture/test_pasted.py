import base64
import json
import pickle
import pprint
import textwrap

import pytest

import ts_wire
from tests.capture.builders import FLUSH, FLUSHED, frames_in, listed_frames, request, rules
from tests.support import CAPTURES, VECTORS, from_hex
from ts_wire.capture import Capture, CaptureError
from ts_wire.capture.formats import raw

AWKWARD = ts_wire.UpdateWeightsFromTensorReqInput(
    serialized_named_tensors=[bytes(range(256)), b"\x001 b'[1]' \\x"],
    load_format='it\'s "é"',
    flush_cache=True,
).encode()
NEXT = request("r").encode()


def wrapped(text, width):
    return "\n".join(text[at : at + width] for at in range(0, len(text), width))


def rust_bytes(data):
    named = {0: r"\0", 10: r"\n", 34: r"\"", 92: r"\\"}
    text = "".join(named.get(x) or (chr(x) if 32 <= x < 127 else f"\\x{x:02x}") for x in data)
    return f'b"{text}"'


def c_array(data):
    rows = textwrap.fill(", ".join(f"0x{x:02x}" for x in data), initial_indent="  ")
    return f"unsigned char m[{len(data)}] = {{\n{rows}\n}};\nunsigned int m_len = {len(data)};"


FORMS = {
    "hex": bytes.hex,
    "upper hex": lambda data: "0X" + data.hex().upper(),
    "spaces": lambda data: data.hex(" "),
    "colons": lambda data: data.hex(":"),
    "0x each": lambda data: " ".join(map(hex, data)),
    "0x and commas": lambda data: ", ".join(map(hex, data)),
    "no-break spaces": lambda data: str(list(data)).replace(" ", "\xa0"),
    "escapes": lambda data: "".join(f"\\x{x:02x}" for x in data),
    "wrapped hex": lambda data: wrapped(data.hex(), 60),
    "oddly wrapped hex": lambda data: wrapped(data.hex(), 37),
    "a byte a line": lambda data: data.hex("\n"),
    "fenced hex": lambda data: f"```\n{data.hex()}\n```",
    "hex in a log": lambda data: (
        f"[2026-01-02 10:11:12] WARN id=cafe0123 bad frame={data.hex()} n=3"
    ),
    "spaced hex in a log": lambda data: f"12:00:01 dropped: {data.hex(' ')} because of that",
    "base64": lambda data: base64.b64encode(data).decode(),
    "wrapped base64": lambda data: base64.encodebytes(data).decode(),
    "URL-safe base64": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "base64 in a log": lambda data: json.dumps(
        {"msg": "x", "data": base64.b64encode(data).decode()}
    ),
    "rust": lambda data: str(list(data)),
    "rust hex": lambda data: f"[{', '.join(f'{x:x}' for x in data)}]",
    "rust source": lambda data: f"let m: [u8; 9] = vec![{', '.join(f'{x}u8' for x in data)}];",
    "rust pretty": lambda data: "[\n" + "".join(f"    {x},\n" for x in data) + "]",
    "rust log": lambda data: f"\x1b[33mWARN\x1b[0m smg: ids=[1, 2, 3] frame={list(data)} len=[7]",
    "rust Bytes": lambda data: f"ZmqMessage {{ frames: [{rust_bytes(data)}] }}",
    "signed": lambda data: str([x - 256 * (x > 127) for x in data]),
    "c": c_array,
    "python": repr,
    "bytearray": lambda data: repr(bytearray(data)),
    "pprint": lambda data: pprint.pformat(data, width=50),
    "python log": lambda data: f"[12:00 TP0] can't decode (id b'ab'): {data!r}, it's dropped",
    "python in a JSON log": lambda data: json.dumps({"message": f"got {data!r}"}),
    "json": lambda data: json.dumps({"frames": [data.hex()]}),
    "fenced json": lambda data: f'```json\n// a note\n{{"frames": ["{data.hex()}"]}}\n```',
    "indented json": lambda data: json.dumps({"frames": [data.hex()]}, indent=2),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: (text + "\n").replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: f"\n\n{text}\n".replace("\n", "\n\n").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_alone_and_several_in_a_row(form):
    for data in AWKWARD, FLUSHED:
        assert frames_in(FORMS[form](data).encode()) == [[data]]
    text = "\n".join(map(FORMS[form], [AWKWARD, FLUSH, NEXT]))
    assert frames_in(text.encode()) == [[AWKWARD], [FLUSH], [NEXT]]


@pytest.mark.parametrize("saved", SAVED)
def test_each_form_as_editors_save_it(saved):
    for name, form in FORMS.items():
        assert frames_in(SAVED[saved](form(AWKWARD))) == [[AWKWARD]], name


@pytest.mark.parametrize("form", ["hex", "base64", "rust", "python"])
def test_every_vector(form):
    for vector in VECTORS:
        payload = from_hex(vector["frames"])[0]
        if len(payload) < 3000:
            assert frames_in(FORMS[form](payload).encode()) == [[payload]], vector["name"]


@pytest.mark.parametrize(
    "text",
    [
        repr([b"\x00", NEXT, b"tensor"]),
        "recv " + repr([b"\x01\x00", b"\x00", NEXT, b"tensor"]) + " from engine",
        pprint.pformat([b"\x00", NEXT, b"tensor"], width=40),
        repr([bytearray(b"\x00"), bytearray(NEXT), bytearray(b"tensor")]),
        repr((b"\x00", NEXT, b"tensor")),
        str([[0], list(NEXT), list(b"tensor")]),
        json.dumps(["00", NEXT.hex(), b"tensor".hex()]),
    ],
    ids=range(7),
)
def test_a_list_holds_the_frames_of_one_message(text):
    assert frames_in(text.encode()) == [[b"\x00", NEXT, b"tensor"]]


def test_a_list_of_whole_messages_is_several():
    assert frames_in(repr([FLUSH, FLUSHED]).encode()) == [[FLUSH], [FLUSHED]]


def test_a_literal_that_the_logger_cut_off():
    text = f"bad message: {NEXT!r}"[:75] + "..."
    ((found,),) = frames_in(text.encode())
    assert NEXT.startswith(found)
    assert len(found) > 30


def test_a_message_deep_in_a_log():
    log = "INFO step 12 [3, 4] ok, it's fine\n" * 4000 + f"ERROR {FLUSH!r}\n"
    assert frames_in(log.encode()) == [[FLUSH]]


def test_a_broken_line_spoils_no_other():
    capture = Capture(f"{NEXT.hex()[:81]}\n{FLUSH.hex()}\nwhat?\n{FLUSHED.hex()}".encode())
    assert [message.frames for message in capture] == [[NEXT[:40]], [FLUSH], [FLUSHED]]
    assert [finding.text[:12] for finding in capture.findings] == ["line 1: 81 h", "line 3 is no"]


def test_format_settles_what_is_ambiguous():
    assert frames_in(b"9100") == [[b"\x91\x00"]]
    assert frames_in(b"9100", format="base64") == [[base64.b64decode("9100")]]
    assert frames_in(b"9100", format="raw") == [[b"9100"]]
    with pytest.raises(CaptureError, match="a format is one of"):
        Capture(b"", format="morse")


@pytest.mark.parametrize("chunk", [1, 50, 1 << 20])
def test_raw_messages_in_a_row(chunk):
    messages = [*listed_frames("gateway.jsonl"), [pickle.dumps({"a": 1}, 4)], [AWKWARD]]
    data = b"".join(frame for frames in messages for frame in frames)
    chunks = (data[at : at + chunk] for at in range(0, len(data), chunk))
    assert list(raw.split_raw(chunks)) == messages


@pytest.mark.parametrize(
    "bad", [FLUSHED[:-1], FLUSHED[:9], NEXT[:50], b"\xc1junk", FLUSH + b"\1\2"]
)
def test_raw_reading_goes_on_after_a_broken_message(bad):
    assert frames_in(NEXT + FLUSH + bad + FLUSHED + NEXT)[-2:] == [[FLUSHED], [NEXT]]


def test_a_dump_with_a_missing_row_is_refused():
    rows = [f"{at:08x}: {AWKWARD[at : at + 16].hex(' ', -2)}  ...." for at in range(0, 64, 16)]
    assert frames_in("\n".join(rows).encode()) == [[AWKWARD[:64]]]
    with pytest.raises(CaptureError, match="line 1: the rows of this dump do not add up"):
        frames_in("\n".join(rows[:1] + rows[2:]).encode())


def test_text_may_spell_a_whole_pcap():
    text = base64.encodebytes((CAPTURES / "gateway.pcap").read_bytes())
    assert frames_in(text) == listed_frames("gateway.jsonl")


@pytest.mark.parametrize(
    "line",
    [
        '{"frames": ["9g"]}',
        '{"frames": []}',
        '{"frames": ["90"], "socket": "side"}',
        '{"frames": ["90"], "time": NaN}',
        '{"frames": ["90"], "engine": true}',
        '{"frames": ["90',
        "[" * 100_000 + "]",
        "7",
    ],
    ids=range(8),
)
def test_a_bad_json_line_is_named_and_the_rest_is_read(line):
    good = json.dumps({"frames": [FLUSH.hex()]})
    capture = Capture(f"{good}\n{line}\n{good}".encode())
    assert (len(list(capture)), rules(capture.findings)) == (2, ["unreadable"])
    assert capture.findings[0].text.startswith("line 2: ")


def test_a_whole_number_may_have_a_point():
    line = {"frames": [FLUSHED.hex()], "socket": "output", "time": 2.0, "engine": 1.0}
    [message] = Capture(json.dumps(line).encode())
    assert repr((message.time, message.engine)) == "(2.0, 1)"
    capture = Capture(json.dumps(line | {"engine": 1.5}).encode())
    assert not list(capture) and "engine cannot be 1.5" in capture.findings[0].text
