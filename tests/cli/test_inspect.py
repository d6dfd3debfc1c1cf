import json
import os
import pickle
import pty
import random
import subprocess
import sys

import msgpack
import pytest

import ts_wire
from tests.capture.builders import FLUSH, FLUSHED, listed_frames, pcapng_of, request, segments_of
from tests.cli.running import run
from tests.support import CAPTURES, ROOT

STUCK = CAPTURES / "stuck_weight_update.pcap"
COMMAND = [sys.executable, "-m", "ts_wire", "inspect"]
HOSTILE = "\x1b[2J\x9b[bold red]x[/]\u202e\r\n"


def test_the_stuck_update_is_explained():
    status, out, err = run("inspect", STUCK)
    lines = out.splitlines()
    assert (status, err, len(lines)) == (1, "", 26)
    assert lines[15].endswith("<- 1    FlushCacheReqOutput  REFUSED  (#13, 41.3 ms)")
    assert "40 tensors, 4.7 GB" in lines[19]
    assert lines[22].startswith("fault: #13 FlushCacheReqInput: refused by engine 1")
    assert lines[23].startswith("fault: #19 UpdateWeightsFromDistributedReqInput: 1 of 2 replies")


def test_a_weight_update_shows_its_exact_size():
    assert (
        f"40 tensors, 4.7 GB ({40 * 14336 * 4096 * 2:,} bytes)"
        in run("inspect", "--tree", STUCK).out
    )


def test_remarks_leave_the_status_at_0():
    status, out, _ = run("inspect", CAPTURES / "large_image.jsonl")
    assert (status, "remark: #4 " in out) == (0, True)


def test_arguments_files_and_standard_input_agree(tmp_path):
    (tmp_path / "m").write_bytes(FLUSHED)
    tree = run("inspect", FLUSHED.hex()).out
    fields = "  rid: nil\n  http_worker_ipc: nil\n  success: true\n"
    assert tree.startswith(f"FlushCacheReqOutput ({len(FLUSHED)} bytes)\n{fields}")
    for words in [FLUSHED.hex()], FLUSHED.hex(" ").split(), [tmp_path / "m"], ["-"], []:
        assert run("inspect", *words, stdin=FLUSHED) == (0, tree, "")


def test_absent_and_unknown_fields_are_marked():
    assert (
        "  mode: 'abort'  (absent)\n"
        in run("inspect", stdin=msgpack.packb(["PauseSchedulerReqInput"])).out
    )
    known = msgpack.unpackb(FLUSHED)
    status, out, _ = run("inspect", stdin=msgpack.packb([*known, 7]))
    assert (status, f"  [{len(known)}]: 7  (unknown to us)\n" in out) == (0, True)


def test_long_values_are_summarised_unless_full():
    data = request("r", input_ids=list(range(5000)), input_text="ab" * 500).encode()
    short, full = run("inspect", stdin=data).out, run("inspect", "--full", stdin=data).out
    assert "7, ... 5,000 items in all]" in short
    assert "(1,000 characters)" in short
    assert str(list(range(5000))) in full
    assert "ab" * 500 in full


def test_tensors_are_summarised_unless_full():
    path, frames = CAPTURES / "large_image.pcap", listed_frames("large_image.jsonl")[4]
    assert (
        "tensor bfloat16 [1, 3, 112, 112], 75.3 kB in frame 1" in run("inspect", "--tree", path).out
    )
    assert frames[2].hex() in run("inspect", "--full", path).out


def test_hex_marks_the_faulty_byte_and_reads_on():
    fields = ["InitWeightsUpdateGroupReqInput", None, None, "192.0.2.10", "29500", 1, 3]
    status, out, _ = run("inspect", "--hex", stdin=msgpack.packb(fields))
    (marked,) = [" ".join(line.split()) for line in out.splitlines() if "<--" in line]
    assert status == 1
    assert (
        marked
        == "45 a5 32 39 35 30 30 master_port: '29500' <-- byte 45: expected int, got str '29500'"
    )
    assert "world_size: 3" in out


def test_full_hex_shows_each_byte_once():
    data = request("r", input_ids=list(range(300))).encode()
    rows = run("inspect", "--hex", "--full", stdin=data).out.splitlines()
    assert bytes.fromhex("".join(row[8:44] for row in rows)) == data


def test_a_message_cut_at_any_byte_has_one_mark():
    data = ts_wire.SetInternalStateReq(server_args={"a": [1, 300, {"b": 2.5}]}).encode()
    for size in range(1, len(data)):
        status, out, _ = run("inspect", "--hex", data[:size].hex())
        assert (status, out.count("<-- byte")) == (1, 1), out


def test_an_unknown_tag_shows_the_raw_structure():
    status, out, _ = run("inspect", stdin=msgpack.packb(["FlushCacheReqOutpt", None, {"k": [1]}]))
    assert status == 1
    assert "  [2]: map of 1 entry\n    'k': [1]\n" in out
    assert "the nearest known one is 'FlushCacheReqOutput'" in out


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_is_named_and_not_loaded(protocol, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    data = pickle.dumps(Marker(), protocol)
    for given in data, data.hex(), f"got {data!r}":
        status, out, _ = run("inspect", stdin=given)
        assert (status, f"a pickle of protocol {protocol}" in out) == (1, True)
    assert not (tmp_path / "loaded").exists()


def test_untagged_payloads_are_recognised_or_named():
    payloads = [frames[-1].hex() for frames in listed_frames("gateway.jsonl")]
    tags = [each["_tag"] for each in run("inspect", "--json", CAPTURES / "gateway.jsonl").objects]
    assert [each["_tag"] for each in run("inspect", "--json", *payloads).objects] == tags
    sampling = ts_wire.SamplingParams(top_k=5).encode().hex()
    assert "name an untagged struct with --type" in run("inspect", sampling).out
    assert "  top_k: 5\n" in run("inspect", "--type", "SamplingParams", sampling).out


def test_json_keeps_findings_off_standard_output():
    result = run("inspect", "--json", STUCK)
    assert (result.status, len(result.objects), result.err.count("fault: ")) == (1, 20, 2)
    assert result.objects[14] == run("inspect", "--json", FLUSHED.hex()).objects[0] | {
        "_tag": "FlushCacheReqOutput",
        "rid": None,
        "http_worker_ipc": None,
        "success": False,
        "_index": 15,
        "_time": pytest.approx(1798195773.265292, abs=1e-6),
        "_socket": "output",
        "_sender": "engine",
        "_engine": 1,
        "_peer": "127.0.0.1:33344",
        "_reply_to": 13,
        "_latency": 0.041277,
    }


def test_filters():
    def indexes(*words):
        return [each["_index"] for each in run("inspect", "--json", *words).objects]

    gateway = CAPTURES / "gateway.pcap"
    assert indexes(STUCK, "--tag", "Flush*") == [13, 14, 15]
    assert indexes(STUCK, "--tag", "Flush*", "--engine", 1) == [13, 15]
    assert indexes(gateway, "--tag", "stop_profile", "--tag", "EngineDead") == [46, 56]
    assert indexes(gateway, "--rid", "my-rid-é") == [30, 31, 32, 33]
    assert indexes(gateway, "--rid", "cmpl-LFei*") == [37, 38, 39]


def test_stats():
    rows = {
        row.split()[0]: row.split()[1:]
        for row in run("inspect", "--stats", STUCK).out.splitlines()
        if row
    }
    assert " ".join(rows["FlushCacheReqInput"]) == "1 22 2 30.9 ms 41.1 ms 41.3 ms"
    assert rows["FlushCacheReqOutput"] == ["2", "48"]
    assert rows["total"][0] == "20"


def test_engines_option():
    assert run("inspect", "--engines", 3, STUCK).out.count("2 of 3 replies") == 6


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["missing.pcap"], "missing.pcap: no such file"),
        (["captures/today"], "neither a file nor a message"),
        ([CAPTURES], "directory"),
        (["--type", "SamplingParam", "90"], "nearest known one is 'SamplingParams'"),
        (["--format", "pcap", "90"], "no pcap"),
        (["--schema", STUCK, "90"], "stuck_weight_update.pcap"),
    ],
)
def test_wrong_usage(words, reason):
    status, out, err = run("inspect", *words)
    assert (status, out) == (2, "")
    assert reason in err


def test_a_missing_file_does_not_stop_the_others():
    status, out, _ = run("inspect", CAPTURES, STUCK)
    assert (status, "1 of 2 replies" in out) == (2, True)


def test_text_from_the_wire_stays_text():
    messages = [
        ["FlushCacheReqOutput", HOSTILE, None, HOSTILE],
        ["PauseSchedulerReqOutput", None, None, False, HOSTILE, {HOSTILE: 1}],
        [HOSTILE + "ReqInput", None],
        [1, HOSTILE, [HOSTILE]],
    ]
    lines = [json.dumps({"socket": "input", "frames": [msgpack.packb(m).hex()]}) for m in messages]
    for view in "--tree", "--hex", "--stats", "--json":
        _, out, err = run("inspect", view, stdin="\n".join(lines))
        assert (out + err).replace("\n", "").isprintable()
        assert "[bold red]x[/]" in out


def on_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(
        [*COMMAND, *words], stdout=theirs, stderr=theirs, env=environment, cwd=ROOT
    ):
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(4096):
                    chunks.append(chunk)
            except OSError:
                pass
    return b"".join(chunks)


def test_colour_only_on_a_terminal_and_not_under_no_color():
    data = ts_wire.ProfileReqOutput(success=True, message=HOSTILE).encode().hex()
    coloured = on_a_terminal(data)
    assert b"\x1b[36m" in coloured
    assert rb"\x1b[2J\x9b[bold red]x[/]" in coloured
    assert b"\x1b" not in on_a_terminal(data, NO_COLOR="1")


def test_a_large_file_gets_a_progress_bar(tmp_path):
    update = ts_wire.UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=[bytes(1 << 20)], load_format=None, flush_cache=True
    )
    (tmp_path / "large").write_bytes(update.encode() * 9)
    assert b"Reading" in on_a_terminal("--stats", tmp_path / "large")


def test_a_closed_pipe_is_quiet_and_an_ascii_one_gets_escapes(tmp_path):
    (tmp_path / "many").write_bytes(ts_wire.AbortReq(rid="é").encode() + FLUSH * 20_000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        [*COMMAND, tmp_path / "many"], cwd=ROOT, env=environment, **pipes
    ) as process:
        assert rb"rid: '\xe9'" in process.stdout.read(100)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_no_damage_to_any_form_gives_a_traceback():
    rng, payload = random.Random(0), request("r").encode()
    samples = [
        STUCK.read_bytes(),
        pcapng_of(segments_of(STUCK.name)),
        (CAPTURES / "version_1.tswire").read_bytes(),
        (CAPTURES / "rl_calls.jsonl").read_bytes()[:3000],
        *(payload * 2, payload.hex().encode(), repr([b"\0", payload]).encode()),
    ]
    for _ in range(150):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 12)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        view = rng.choice(["--hex", "--json", "--stats"])
        assert run("inspect", view, stdin=bytes(data)).status in (0, 1, 2)
