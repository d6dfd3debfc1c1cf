"""`ts-wire redact`: nothing private is left, and the findings and timings are the same."""

import dataclasses
import pickle
import stat
import struct

import msgpack
import pytest

import ts_wire
from tests.capture.builders import analyse, batch, received, request, rules, sent
from tests.cli.running import run
from tests.support import CAPTURES, DATA
from ts_wire import schema
from ts_wire.capture import Capture, CapturedMessage, RecordingWriter, Timeline
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.redaction.policy import treatment_of
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.plan import Kind
from ts_wire.messages.catalog import STRUCTS

SECRET, SECRET_INT, SECRET_FLOAT = "hunter2", 0x5EC2E7, 0.1234567890123
TRACES = [
    SECRET.encode(),
    *(SECRET_INT.to_bytes(3, order) for order in ("big", "little")),
    str(SECRET_INT).encode(),
    struct.pack(">d", SECRET_FLOAT),
]
ANYTHING = {SECRET: [SECRET, SECRET_INT, SECRET_FLOAT, msgpack.ExtType(9, SECRET.encode())]}
ANYTHING |= {SECRET_INT: SECRET.encode(), str(SECRET_INT): {"rid": SECRET}}
# These are the only fields whose numbers stay. None of them may be about content.
CONTENT = ("token_id", "_ids", "_idx", "_val", "hash", "embed", "hidden", "seed", "bias", "room")


def planted(node, name=""):
    """Return a wire value of this type with a secret in each of its parts."""
    keeps_numbers = treatment_of(name) in (Treatment.NUMBER, Treatment.SHAPE, Treatment.VERSION)
    match node.kind:
        case Kind.STRUCT | Kind.TAGGED:
            (declaration, *_) = node.declarations
            variant = next(iter(declaration.variants.values()), declaration)
            return planted_struct(struct_of(variant if declaration.is_family else declaration))
        case Kind.LIST | Kind.VAR_TUPLE:
            return [planted(node.items[0], name)]
        case Kind.TUPLE:
            return [planted(item, name) for item in node.items]
        case Kind.DICT:
            key = SECRET if node.items[0].kind is Kind.ANY else planted(node.items[0])
            return {key: planted(node.items[1])}
        case Kind.UNION:
            return planted(next(item for item in node.items if item.kind is not Kind.NIL), name)
        case Kind.TENSOR:
            return ["uint8", [len(SECRET)], msgpack.ExtType(3, SECRET.encode())]
        case Kind.CHOICE:
            return next(iter(node.choices))
        case Kind.INT:
            return 1 if keeps_numbers else SECRET_INT
        case Kind.FLOAT:
            return 1.0 if keeps_numbers else SECRET_FLOAT
    simple = {Kind.STR: SECRET, Kind.BYTES: SECRET.encode(), Kind.BOOL: True, Kind.NIL: None}
    return simple.get(node.kind, ANYTHING)


def planted_struct(layout):
    assert not [
        field.name
        for field in layout.fields
        if treatment_of(field.name) is Treatment.NUMBER and field.name.endswith(CONTENT)
    ]
    values = {field.name: planted(field.node, field.name) for field in layout.fields}
    if layout.layout == "map":
        tag = {layout.declaration.tag_field: layout.tag} if layout.declaration.tag_field else {}
        return tag | values | {SECRET: ANYTHING}
    return [*([layout.tag] if layout.layout == "tagged" else []), *values.values(), ANYTHING]


@pytest.fixture
def redact(tmp_path):
    """Return a function that redacts a capture, or some messages, and checks the result."""

    def redacted(source, *options):
        if isinstance(source, list):
            messages, source = source, tmp_path / "private.tswire"
            with RecordingWriter(source) as writer:
                for message in messages:
                    writer.write(message)
        result = run("redact", *options, source, tmp_path / "safe.tswire")
        assert result.status == 0
        assert "with the same" in result.err
        data = (tmp_path / "safe.tswire").read_bytes()
        assert [trace for trace in TRACES if trace in data] == []
        return tmp_path / "safe.tswire"

    return redacted


def test_secret_in_every_field_is_gone_and_the_messages_still_decode(redact):
    messages = [
        CapturedMessage(
            [msgpack.packb(planted_struct(struct_of(cls.__wire__))), SECRET.encode()],
            type_name=name,
        )
        for name, cls in STRUCTS.items()
    ]
    for cls, message in zip(STRUCTS.values(), Capture(redact(messages)), strict=True):
        assert cls.decode_frames(message.frames).unknown_fields is not None


@pytest.mark.parametrize(
    ("name", "before", "socket"),
    [
        ("EngineCoreRequest", [b"\0"], "input"),
        ("EngineCoreOutputs", [], "output"),
        ("EngineCoreReadyResponse", [], "input"),
        ("KVEventBatch", [SECRET.encode(), bytes(8)], "events"),
    ],
)
def test_secret_in_every_field_of_vllm_is_gone(redact, name, before, socket):
    cls = schema.revision("vllm-0.35.0").classes()[name]
    value = planted_struct(struct_of(cls.__wire__))
    # A batch of events is told by its length, among other things.
    payload = msgpack.packb(value[:2] if name == "KVEventBatch" else value)
    message = CapturedMessage([*before, payload], 1.0, socket, "frontend" if before else "engine")
    (entry,), _ = analyse(redact([message]))
    assert type(entry.value) is cls


@pytest.mark.parametrize(
    "frames",
    [
        [msgpack.packb([f"{SECRET}ReqInput", SECRET, ANYTHING])],
        [msgpack.packb([f"X{SECRET}ReqInput", SECRET, ANYTHING])],
        [msgpack.packb(["FlushCacheReqInput", ANYTHING])],
        [msgpack.packb(["PauseSchedulerReqInput", None, None, SECRET])],
        [msgpack.packb(["AbortReq", SECRET * 2])[:-1]],
        [msgpack.packb(["AbortReq", "a"]) + msgpack.packb(SECRET)],
        [msgpack.packb(ANYTHING)],
        [b"\x02", msgpack.packb([1, SECRET, [SECRET, SECRET_INT, ANYTHING, [SECRET_INT]]])],
        [b"\x02", msgpack.packb([1, "update_weights_from_disk", [{"model_path": SECRET}]])],
        [b"\x01", msgpack.packb([SECRET])],
        [b"\x07", SECRET.encode(), SECRET.encode()],
        [pickle.dumps({"tokenspeed": SECRET})],
        [b"\x91" * 5000 + msgpack.packb(SECRET)],
        [b""],
    ],
)
def test_what_is_not_understood_is_blanked(redact, frames):
    (message,) = Capture(redact([CapturedMessage(frames, 1.0, "input", "frontend")]))
    assert len(message.frames) == len(frames)


def test_addresses_keep_their_ports_and_still_match(redact):
    addresses = ts_wire.HandshakeAddresses(
        inputs=[f"tcp://{SECRET}.example:5556"], outputs=[f"ipc:///home/{SECRET}/out"]
    )
    invitation = ts_wire.HandshakeInitMessage(addresses=addresses).encode()
    message = CapturedMessage([invitation], 1.0, "handshake", "frontend", 0, "[2001:db8::7]:4000")
    later = dataclasses.replace(sent(request("a"), 0, 2.0), address=f"{SECRET}.example:5556")
    later.peer = "127.0.0.1:4001"
    (first, second), _ = analyse(redact([message, later]))
    assert first.value.addresses.inputs == [f"tcp://{second.message.address}"]
    assert second.message.address.endswith(":5556")
    assert first.value.addresses.outputs[0].startswith("ipc:///anon_")
    assert (first.message.peer, second.message.peer) == ("198.18.0.2:4000", "127.0.0.1:4001")


def test_faults_in_tokens_survive(redact):
    params = ts_wire.SamplingParams(stop_token_ids=[SECRET_INT])
    logprobs = {"output_token_logprobs_val": [[float("nan")]], "output_token_logprobs_idx": [[7]]}
    messages = [
        *(
            sent(request(rid, sampling_params=params, return_logprob=rid == "c"), 0)
            for rid in "abc"
        ),
        received(batch({"a": "length"}, output_ids=[[SECRET_INT, 9]], completion_tokens=[2])),
        received(batch({"b": "stop"}, output_ids=[[-3]])),
        received(batch({"c": "stop"}, **logprobs)),
    ]
    found = rules(analyse(messages)[1])
    assert {"past-stop-token", "negative-token", "nan-logprobs"} <= set(found)
    assert rules(analyse(redact(messages))[1]) == found


def timings_of(path):
    records, capture = [], Capture(path)
    timeline = Timeline(observe=records.append)
    entries = [timeline.feed(message) for message in capture]
    names = ("index", "engine", "start", "end", "duration", "tokens", "prompt_tokens", "paused")
    return (
        [(each.message.time, each.engine, each.reply_to, each.latency) for each in entries],
        [[getattr(each, name, None) for name in names] for each in records],
        [(each.rule, each.is_fault, each.index) for each in timeline.findings(capture)],
    )


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(CAPTURES.iterdir()) if path.suffix != ".md"],
    ids=lambda path: path.name,
)
def test_real_capture_keeps_its_findings_and_timings(redact, path):
    safe = redact(path)
    assert timings_of(safe) == timings_of(path)
    assert b"/tmp" not in safe.read_bytes()
    assert stat.S_IMODE(safe.stat().st_mode) == 0o600


def test_text_of_a_line_that_cannot_be_read_is_not_passed_on(redact, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        f'{{"_tag": "AbortReq", "{SECRET}": 1}}\n{{"_tag": "AbortReq"}}'
    )
    assert SECRET in run("inspect", tmp_path / "a.jsonl").out
    assert rules(analyse(redact(tmp_path / "a.jsonl"))[1]) == ["unreadable"]


def test_finding_that_blanking_changes_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("ts_wire.capture.redaction.values.ValueRedactor._token", lambda *_: 0)
    payload = batch({"a": "stop"}, output_ids=[[-3]]).encode().hex()
    result = run("redact", payload, tmp_path / "safe.tswire")
    assert "warning: it lacks the finding negative-token at #1" in result.err


def test_input_is_never_overwritten(tmp_path):
    capture = tmp_path / "capture.pcap"
    capture.write_bytes(original := (CAPTURES / "gateway.pcap").read_bytes())
    assert run("redact", capture, capture).status == 2
    assert run("redact", "no message", capture).status == 2
    assert capture.read_bytes() == original


@pytest.mark.parametrize("length", range(1, 6))
def test_no_prompt_stays_whatever_its_place_takes_it_for(redact, length):
    """Another version of an engine may have its prompt where we expect a tensor or a count."""
    prompt = [SECRET_INT] * length
    first = next(iter(Capture(DATA / "dialects/three_tokens.jsonl")))
    messages = [CapturedMessage([b"\3", msgpack.packb([0, 1, "sleep", [{"length": prompt}]])])]
    fields = msgpack.unpackb(first.frames[1])
    for place in range(1, len(fields)):
        payload = msgpack.packb([*fields[:place], prompt, *fields[place + 1 :]])
        messages.append(CapturedMessage([b"\0", payload], 1.0, "input", "frontend"))
    shifted = msgpack.packb(["BatchTokenIDOutSlim", ["a"], "?", [""], *[prompt] * 5])
    messages += [CapturedMessage([shifted]), CapturedMessage([b"\3", msgpack.packb(prompt)])]
    assert len(list(Capture(redact(messages)))) == len(messages)


def test_small_tokens_are_not_taken_for_a_calls_settings(redact):
    (message,) = Capture(redact([CapturedMessage([b"\2", msgpack.packb([1, "abc", [7, 8, 9]])])]))
    assert msgpack.unpackb(message.frames[1])[2] == [0, 0, 0]


@pytest.mark.parametrize(
    "path", sorted((DATA / "dialects").glob("*.*[lpeg]")), ids=lambda p: p.name
)
def test_every_dialect_keeps_its_findings(redact, path):
    assert [e.tag for e in analyse(redact(path))[0]] == [e.tag for e in analyse(path)[0]]
