"""KV events, as they are published and as they are replayed."""

import msgpack
import pytest

import ts_wire as w
from tests.capture.builders import analyse, rules
from tests.cli.running import run
from tests.support import DATA
from ts_wire.capture import CapturedMessage

KV_LOG = DATA / "conversations" / "kv_multipart.log"
SAMPLES = DATA / "dialects"


def events(sequence, rank=0, topic=b""):
    payload = w.KVEventBatch(ts=1.0, events=[w.AllBlocksCleared()], attn_dp_rank=rank).encode()
    return CapturedMessage([topic, sequence.to_bytes(8, "big"), payload])


def test_pasted_kv_events_show_their_fields():
    out = run("inspect", "--tree", KV_LOG).out
    assert "KVEventBatch  sequence 3: 1 BlockStored, 1 BlockRemoved" in out
    assert "topic 'kv-events'\nsequence number 3\n" in out
    assert "token_ids: [5, 6, 7, 8]" in out


def test_each_rank_and_topic_has_its_own_sequence():
    streams = [events(7), events(0, rank=1), events(3, topic=b"t"), events(8), events(1, rank=1)]
    assert analyse(streams)[1] == []
    (gap,) = analyse([*streams, events(12)])[1]
    assert (gap.index, gap.evidence, "numbers 9 to 11" in gap.text) == (6, (4,), True)
    assert rules(analyse([events(7), events(0)])[1], faults=False) == ["kv-restart"]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("kv_replay.log", [2, 3, 4]),
        ("kv_replay.pcap", [0, 1, 4, 2, 3, 4, 5]),
        ("kv_byte_hashes.log", [0]),
    ],
)
def test_replays_and_hashes_of_bytes_are_read(name, numbers):
    entries, findings = analyse(SAMPLES / name)
    summaries = [str(each).partition("KVEventBatch  ")[2] for each in entries]
    assert list(filter(None, summaries)) == [f"sequence {n}: 1 BlockStored" for n in numbers]
    assert rules(findings) == []
    assert "unread-traffic" not in rules(findings, faults=False)


@pytest.mark.parametrize(
    "before", [[b""], [b"", b""], [b"", b"t"], [b"\0abcd", b"", b"t"], [b"me", b""]]
)
def test_a_replay_is_read_as_either_end_logs_it(before):
    (entry,), findings = analyse(f"got {[*before, *events(7).frames[1:]]}".encode())
    assert (str(entry).endswith("sequence 7: 1 AllBlocksCleared"), findings) == (True, [])


def test_the_request_and_the_end_of_a_replay_are_no_faults():
    sent = [[b"", bytes(8)], [b"", b"\xff" * 8, b""], [b"", b"", b"\xff" * 8, b""]]
    entries, findings = analyse([CapturedMessage(frames, 0, "events") for frames in sent])
    assert ([e.tag for e in entries], findings) == (["ReplayRequest", "ReplayEnd", "ReplayEnd"], [])


@pytest.mark.parametrize(
    ("event", "dialect"),
    [
        (["BlockStored", [1], None, [5], 1], "tokenspeed"),
        (["BlockStored", [1], None, [5], 1, None, "GPU"], "vllm"),
        (["BlockRemoved", [1]], "tokenspeed"),
        (["BlockRemoved", [b"hash"]], "vllm"),
        (["BlockRemoved", [1], "GPU"], "vllm"),
    ],
)
def test_an_event_shows_whose_it_is(event, dialect):
    (entry,), findings = analyse([CapturedMessage([msgpack.packb([1.0, [event], 0])])])
    assert (entry.dialect, findings) == (dialect, [])
