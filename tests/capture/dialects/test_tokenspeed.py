"""TokenSpeed's dialect, which reads SGLang's messages too."""

import array
import json

import msgpack
import pytest

import ts_wire as w
from tests.capture.builders import FLUSH, analyse, received, request
from tests.cli.running import run


def test_sglangs_token_ids_are_no_pickle():
    ids = msgpack.ExtType(1, b"\0\0\0\2\xa1q" + array.array("q", [11, 22, 33]).tobytes())
    out = run("inspect", stdin=msgpack.packb(["NovelReqInput", None, ids])).out
    assert ("ext 1: [11, 22, 33]" in out, "pickle" in out) == (True, False)


@pytest.mark.parametrize(
    ("module", "variable"),
    [(b"sglang.srt", "SGLANG_USE_PICKLE_IPC=0"), (b"tokenspeed", "TOKENSPEED_USE_PICKLE_IPC")],
)
def test_the_advice_about_a_pickle_names_its_engines_variable(module, variable):
    data = b"\x80\x04c" + module + b".io_struct\nFlushCacheReqInput\n)\x81."
    out = run("inspect", data.hex()).out
    assert (variable in out, out.count("_USE_PICKLE_IPC")) == (True, 1)


def test_json_does_not_repeat_a_frame_that_many_tensors_name():
    feature = w.TensorHandle(dtype="uint8", shape=(1 << 20,), data=bytes(1 << 20))
    item = w.MultimodalDataItem(modality=w.Modality.IMAGE, feature=feature)
    payload, frame = request(
        "r", multimodal_inputs=w.MultimodalInputs(mm_items=[item])
    ).encode_frames()
    fields = msgpack.unpackb(payload)
    (inputs,) = [each for each in fields if isinstance(each, list) and isinstance(each[0], list)]
    inputs[0] *= 1000
    frames = [msgpack.packb(fields).hex(), frame.hex()]
    (line,) = run("inspect", "--json", stdin=json.dumps({"frames": frames})).objects
    assert (line["_raw"], "share frames" in line["_error"]) == (frames, True)


def test_a_load_snapshot_shows_its_rank_and_counts():
    pages = dict.fromkeys(["num_active_pages", "num_used_pages", "max_total_pages"], 0)
    counts = {"dp_rank": 1, "num_running_reqs": 11, "num_waiting_reqs": 2}
    snapshot = w.LoadSnapshot(epoch="e", sequence=1, valid_for_ms=1, **counts, **pages)
    assert str(analyse([received(snapshot)])[0][0]).endswith(
        "rank 1: 11 requests running, 2 waiting"
    )


@pytest.mark.parametrize("before", [[b""], [b"", b"\2"], [b"topic"]])
def test_an_empty_frame_or_a_topic_is_never_the_payload(before):
    line = json.dumps({"frames": [frame.hex() for frame in [*before, FLUSH]]})
    shown = run("inspect", "--json", stdin=line)
    assert (shown.status, shown.objects[0]["_tag"]) == (0, "FlushCacheReqInput")
    assert (
        run("encode", "--frames", stdin=shown.out).objects[0]["frames"]
        == json.loads(line)["frames"]
    )
