import json

import msgpack
import pytest

import ts_wire
from tests.capture.builders import FLUSH, FLUSHED, frames_in, request
from tests.cli.running import run
from tests.support import CAPTURES, ROOT, VECTORS

PAUSE = '{"_tag": "PauseSchedulerReqInput", "mode": "wait"}'


def test_every_vector_goes_to_its_value_and_back():
    lines = "\n".join(json.dumps({"type": v["type"], "frames": v["frames"]}) for v in VECTORS)
    shown = run("inspect", "--json", stdin=lines)
    assert shown.objects == [vector["value"] for vector in VECTORS]
    written = run("encode", "--frames", stdin=shown.out)
    assert [line["frames"] for line in written.objects] == [
        vector.get("rewritten", vector["frames"]) for vector in VECTORS
    ]
    inline = run("encode", stdin=shown.out).out.split()
    assert [
        getattr(ts_wire, v["type"]).decode(bytes.fromhex(h)).tag()
        for v, h in zip(VECTORS, inline, strict=True)
    ] == [vector["type"] for vector in VECTORS]


@pytest.mark.parametrize("name", ["gateway.pcap", "large_image.pcap", "rl_calls.jsonl"])
def test_a_capture_survives_the_round_trip(name):
    def fields(objects):
        return [{k: v for k, v in each.items() if k == "_tag" or k[0] != "_"} for each in objects]

    shown = run("inspect", "--json", CAPTURES / name)
    framed = run("encode", "--frames", stdin=shown.out).out
    assert run("inspect", "--json", stdin=framed).objects == shown.objects
    assert run("inspect", "--json", stdin=shown.out).objects == shown.objects
    inline = run("encode", stdin=shown.out).out
    assert fields(run("inspect", "--json", stdin=inline).objects) == fields(shown.objects)


@pytest.mark.parametrize(
    "payload",
    [
        b"\x95" + FLUSHED[1:] + b"\xc4\x01x",
        msgpack.packb(["ReloadForwardReqInput", None, None, 5]),
        FLUSHED[:-1],
        b"ENGINE_CORE_DEAD",
        msgpack.packb(["a", "b"]),
    ],
)
def test_unknown_and_broken_messages_come_back_byte_for_byte(payload):
    shown = run("inspect", "--json", payload.hex()).out
    assert run("encode", stdin=shown) == (0, payload.hex() + "\n", "")


def test_kept_frames_need_the_frames_option():
    shown = run("inspect", "--json", repr([FLUSHED, b"extra"])).out
    assert "use --frames" in run("encode", stdin=shown).err
    assert frames_in(run("encode", "--frames", stdin=shown).out.encode()) == [[FLUSHED, b"extra"]]


def test_encode_reads_json_as_people_write_it():
    expected = ts_wire.PauseSchedulerReqInput(mode="wait").encode().hex() + "\n"
    indented = json.dumps(json.loads(PAUSE), indent=2)
    assert run("encode", PAUSE).out == expected
    assert run("encode", "--type", "PauseSchedulerReqInput", '{"mode": "wait"}').out == expected
    for text in f"{indented}\n{indented}", f"[{PAUSE},\n{PAUSE}]", f"\n{PAUSE}\r\n\r\n{PAUSE}":
        for encoding in "utf-8-sig", "utf-16":
            assert run("encode", stdin=text.encode(encoding)) == (0, expected * 2, "")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            '{"_tag": "FlushCacheReqOutput", "success": 1}',
            "FlushCacheReqOutput.success: expected bool",
        ),
        ('{"_tag": "FlushCacheReqOutput", "sucess": true}', "nearest known one is 'success'"),
        ('{"_tag": "FlushCacheReqInpt"}', "nearest known one is 'FlushCacheReqInput'"),
        ('{"_tag": "Abort", "rids": [1]}', "Abort.rids[0]"),
        ('{"_tag": "Abort", "rid": "a"}', "unknown field 'rid'"),
        ('{"_tag": "PauseSchedulerReqInput", "mode": "wait", "mode": "keep"}', "'mode' twice"),
        ('{"mode": "wait"}', "needs a '_tag'"),
        ("{'_tag': 1}", "not JSON"),
        ("[1]", "expected a JSON object"),
    ],
)
def test_a_bad_line_is_named_and_the_others_are_encoded(line, reason):
    status, out, err = run("encode", stdin=f"{PAUSE}\n{line}\n{PAUSE}")
    assert (status, len(out.split())) == (1, 2)
    assert err.startswith("ts-wire: standard input, line 2: ")
    assert reason in err


def diff(first, second, *options):
    return run("diff", *options, first.encode().hex(), second.encode().hex())


def test_diff_names_each_field_that_differs():
    first = request("a", input_ids=list(range(100)))
    second = request("b", input_ids=[*range(50), 7, *range(50, 100)])
    second.sampling_params = ts_wire.SamplingParams(top_k=1, custom_params={"x": 1})
    second.unknown_fields = ts_wire.UnknownFields(trailing=[True])
    status, out, _ = diff(first, second)
    assert status == 1
    assert out.replace("TokenizedGenerateReqInput", "").splitlines() == [
        ".rid: 'a' -> 'b'",
        ".input_ids[50]: (none) -> 7",
        ".sampling_params.top_k: -1 -> 1",
        ".sampling_params.custom_params: nil -> {'x': 1}",
        "[25]: (none) -> true",
    ]


def test_diff_tells_types_apart_and_takes_nan_for_itself():
    def state(**values):
        return ts_wire.SetInternalStateReq(server_args={"nan": float("nan"), **values})

    assert diff(state(), state()) == (0, "identical\n", "")
    assert (
        diff(state(a=1), state(a=True)).out == "SetInternalStateReq.server_args['a']: 1 -> true\n"
    )


def test_diff_of_tensors_and_of_many_items():
    def image(data):
        item = ts_wire.MultimodalDataItem(
            modality=1, feature=ts_wire.TensorHandle("int8", [99], data)
        )
        return request("r", multimodal_inputs=ts_wire.MultimodalInputs(mm_items=[item]))

    out = diff(image(bytes(99)), image(bytes(90) + b"x" * 9)).out
    assert ".mm_items[0].feature.data: " in out
    assert out.endswith("(from byte 90 on)\n")
    many = request("r", input_ids=[0] * 80), request("r", input_ids=[1] * 80)
    assert diff(*many).out.endswith("... and 30 more differences; --full lists them\n")
    assert len(diff(*many, "--full").out.splitlines()) == 80


def test_diff_of_deeply_nested_lists_of_unequal_length():
    first, second = [1], [2]
    for _ in range(100):
        first, second = [first], [second, 0]
    states = (ts_wire.SetInternalStateReq(server_args={"a": each}) for each in (first, second))
    assert len(diff(*states, "--full").out.splitlines()) == 101


def test_diff_across_forms_layouts_and_types():
    short = msgpack.packb(["FlushCacheReqInput"])
    assert run("diff", repr(short), "-", stdin=FLUSH)[:2] == (
        0,
        "the same values, in different bytes\n",
    )
    assert "message._tag: 'FlushCacheReqInput' -> 'Pause" in run("diff", FLUSH.hex(), PAUSE).out
    good, bad = (msgpack.packb(["FlushCacheReqOutput", None, None, each]) for each in (True, 1))
    status, out, _ = run("diff", good.hex(), bad.hex())
    assert (status, out.splitlines()[1]) == (1, "raw[3]: true -> 1")
    assert run("diff", FLUSH.hex(), CAPTURES / "gateway.pcap").status == 2


def test_a_schema_names_another_engines_fields(tmp_path):
    text = (ROOT / "schemas" / "revision-1.json").read_text("utf-8")
    path = tmp_path / "sibling.json"
    path.write_text(text.replace("PauseScheduler", "PauseGeneration").replace('"mode"', '"tag"'))
    line = {"_tag": "PauseGenerationReqInput", "rid": None, "http_worker_ipc": None, "tag": "keep"}
    payload = msgpack.packb(list(line.values())).hex()
    assert run("inspect", "--schema", path, "--json", payload).objects == [line]
    assert "  tag: 'keep'\n" in run("inspect", "--schema", path, payload).out
    assert run("encode", "--schema", path, json.dumps(line)).out == payload + "\n"
    changed = json.dumps(line | {"tag": "wait"})
    assert run("diff", "--schema", path, payload, changed).out.endswith(".tag: 'keep' -> 'wait'\n")


def test_a_known_revision_is_a_schema_too():
    update = ts_wire.UpdateWeightFromDiskReqInput(model_path="/m").encode().hex()
    assert "[6]: true  (unknown to us)" in run("inspect", "--schema", "release-0.1.1", update).out
    assert run("inspect", "--schema", "release-0.1.1", CAPTURES / "large_image.pcap").status == 0
