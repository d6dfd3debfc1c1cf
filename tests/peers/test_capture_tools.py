"""The inspector against what xxd, hexdump, od, Wireshark's tools and libzmq really write."""

import select
import socket
import subprocess

import pytest
import zmq

import ts_wire
from tests.capture import builders
from tests.capture.builders import FLUSHED, analyse, frames_in, listed_frames, rules
from tests.cli.running import run
from tests.support import CAPTURES

PAYLOADS = [
    FLUSHED,
    ts_wire.AbortReq(rid="a|b  > <|").encode(),
    ts_wire.PickleWrapper(data=bytes(range(256)) + bytes(100) + b"  *\n" * 9 + b" ").encode(),
    ts_wire.LoadSnapshot.decode(b"\x9a\xacLoadSnapshot\xa2ab" + bytes(8)).encode(),
    b"\x91\xa1a",
]


def tool(command, data=b""):
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=60).stdout


@pytest.mark.parametrize(
    "command",
    [
        *(
            "xxd",
            "xxd -u",
            "xxd -g1",
            "xxd -g4 -c32",
            "xxd -g0",
            "xxd -c7",
            "xxd -a",
            "xxd -o 4096",
        ),
        *("xxd -p", "xxd -p -c0", "xxd -i", "xxd -e", "xxd -d", "xxd -b"),
        *("hexdump -C", "hexdump -Cv", "hexdump", "hexdump -x", "hexdump -b", "hexdump -c"),
        *("od", "od -v", "od -x", "od -b", "od -c", "od -tx1", "od -tx1z", "od -Ax -tx1z -v"),
        *("od -Ad -tx1", "od -tu1", "od -td1", "od -tx4", "od -Ax -tx1 -w8", "od -d"),
        *("od -An -v -tx1", "od -An -v -tu1", "od -An -v", "od -An -v -x", "base64"),
    ],
)
def test_dumps(command):
    for payload in PAYLOADS:
        text = tool(command.split(), payload)
        assert frames_in(text) == [[payload]], text.decode()
        assert frames_in(text.decode().replace("\n", "\r\n\r\n").encode("utf-16")) == [[payload]]


@pytest.mark.parametrize("command", ["xxd", "hexdump -C", "od", "od -Ax -tx1"])
def test_dumps_in_a_row_with_their_prompts(command):
    text = b"".join(b"$ dump it\n" + tool(command.split(), each) for each in PAYLOADS)
    assert frames_in(text) == [[each] for each in PAYLOADS]


def test_od_without_offsets_cannot_say_how_often_a_line_repeats():
    _, findings = analyse(tool(["od", "-An", "-tx1"], PAYLOADS[2]))
    assert "od -v" in findings[0].text


@pytest.mark.parametrize("file_format", ["pcapng", "nsecpcap", "modpcap"])
def test_wiresharks_files(file_format):
    data = tool(["editcap", "-F", file_format, CAPTURES / "gateway.pcap", "-"])
    assert frames_in(data) == listed_frames("gateway.jsonl")


def test_a_pcapng_with_interfaces_of_different_links_and_clocks(tmp_path):
    segments = builders.segments_of("gateway.pcap")
    (tmp_path / "a").write_bytes(builders.pcap_of(segments[::2], "cooked v2", ticks=10**9))
    (tmp_path / "b").write_bytes(builders.pcap_of(segments[1::2], "loopback"))
    merged = tool(["mergecap", "-w", "-", tmp_path / "a", tmp_path / "b"])
    assert frames_in(merged) == listed_frames("gateway.jsonl")


def test_editcaps_snap_length():
    _, findings = analyse(tool(["editcap", "-s", "128", CAPTURES / "gateway.pcap", "-"]))
    assert "snap-length" in rules(findings, faults=False)


def test_a_payload_copied_from_tshark_still_has_its_zmtp_header():
    wanted = ["-Y", 'tcp contains "ControlReplySlim" or tcp contains "flush_cache"']
    fields = ["-T", "fields", "-e", "tcp.payload"]
    found = frames_in(tool(["tshark", "-r", CAPTURES / "gateway.pcap", *wanted, *fields]))
    listed = listed_frames("gateway.jsonl")
    assert found == [f for f in listed if b"ControlReplySlim" in f[-1] or b"flush_cache" in f[-1]]


def relayed(configure, messages):
    """Return the TCP bytes that a libzmq PUSH socket sends to a PULL socket."""
    with (
        zmq.Context() as context,
        context.socket(zmq.PULL) as pull,
        context.socket(zmq.PUSH) as push,
        socket.create_server(("127.0.0.1", 0)) as relay,
    ):
        push.linger = 0
        relay.settimeout(30)
        configure(pull, push)
        port = pull.bind_to_random_port("tcp://127.0.0.1")
        push.connect(f"tcp://127.0.0.1:{relay.getsockname()[1]}")
        for frames in messages:
            push.send_multipart(frames)
        pieces, left = [], len(messages)
        with relay.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            for _ in range(3000):
                for source in select.select([near, far], [], [], 0.01)[0]:
                    data = source.recv(30_000)
                    (far if source is near else near).sendall(data)
                    pieces += [data] if source is near else []
                while pull.poll(0):
                    left -= bool(pull.recv_multipart())
                if not left:
                    return builders.pcap_of(builders.stream(1, 2, *pieces))
    raise AssertionError("libzmq did not deliver the messages")


def test_libzmqs_own_framing():
    messages = [[FLUSHED], listed_frames("large_image.jsonl")[4][1:], [FLUSHED, b""]]
    assert frames_in(relayed(lambda pull, push: None, messages)) == messages


def test_libzmqs_encryption():
    def encrypt(pull, push):
        push.curve_serverkey, pull.curve_secretkey = zmq.curve_keypair()
        push.curve_publickey, push.curve_secretkey = zmq.curve_keypair()
        pull.curve_server = True

    entries, findings = analyse(relayed(encrypt, [[FLUSHED]]))
    assert (entries, [each.rule for each in findings]) == ([], ["encrypted"])


@pytest.mark.parametrize(
    ("pattern", "said", "status"),
    [
        ("progress_bar.log", "FlushCacheReqOutput (24 bytes)", 0),
        ("wrapped.log", "missing on this node", 0),
        ("go_quoted.log", "missing on this node", 0),
        ("through_utf8.txt", "went through a text decoder", 1),
        ("coalesced_frames.txt", "24 trailing bytes", 1),
        ("compressed.pcap.zst", "1 of 2 replies", 1),
        ("behind_nat.pcap", "   7    0.033", 0),
        ("swapped_ports.pcap", "addresses are swapped", 1),
        ("rotated/*.pcap", "#56 engine 0", 1),
    ],
)
def test_inputs_from_the_field(shared, pattern, said, status):
    result = run("inspect", *(shared / "field_inputs").glob(pattern))
    assert (said in result.out, result.status) == (True, status), result.out


def test_each_of_the_crates_files_is_one_message(shared):
    paths = list((shared / "public/tokenspeed-wire").glob("*.hex"))
    assert paths
    for path in paths:
        assert frames_in(path) == [list(map(bytes.fromhex, path.read_text().split()))], path.name
