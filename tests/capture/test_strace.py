"""strace's output in its many forms. tests/peers has what the real strace writes."""

import pytest

import ts_wire
from tests.capture import builders as b
from tests.capture.builders import FLUSH, FLUSHED, analyse, framed, frames_in, rules
from tests.support import CAPTURES
from ts_wire.capture import Capture

AWKWARD = ts_wire.UpdateWeightsFromTensorReqInput(
    serialized_named_tensors=[bytes(range(256)), b'\\x41\\"..., ") = 5\x001'],
    load_format=None,
    flush_cache=True,
).encode()
INPUT, OUTPUT = '7<UNIX-STREAM:[11->12,"/run/in"]>', '8<UNIX-STREAM:[21->22,"/run/out"]>'


def in_hex(data):
    return "".join(f"\\x{byte:02x}" for byte in data)


def in_octal(data):
    named = {9: "\\t", 10: "\\n", 11: "\\v", 12: "\\f", 13: "\\r", 34: '\\"', 92: "\\\\"}
    return "".join(
        named.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:0{width}o}")
        for byte, after in zip(data, data[1:] + b" ", strict=True)
        for width in [3 if chr(after) in "01234567" else 1]
    )


def call(name, socket, data, spell=in_hex, size=None, dots=""):
    moved = len(data) if size is None else size
    return f'{name}({socket}, "{spell(data)}"{dots}, {len(data)}, 0, NULL, 0) = {moved}'


def trace(*lines):
    return "".join(f"5 {1.8e9 + n:.6f} {line}\n" for n, line in enumerate(lines)).encode()


ASKED, ANSWERED = call("sendto", INPUT, framed(FLUSH)), call("recvfrom", OUTPUT, framed(FLUSHED))


@pytest.mark.parametrize("spell", [in_hex, in_octal])
@pytest.mark.parametrize(
    "socket",
    [
        "7",
        "7<socket:[11]>",
        f"7<{in_hex(b'socket:[11]')}>",
        "7<UNIX:[11]>",
        '7<UNIX-STREAM:[11->12,@"a>b"]>',
        "7<TCP:[10.0.0.1:5->10.0.0.2:6]>",
        "7<TCPv6:[[::1]:5->[::1]:6]>",
    ],
)
def test_sockets_and_strings_as_each_option_prints_them(socket, spell):
    data = framed(AWKWARD)
    lines = [call("sendto", socket, piece, spell) for piece in (data[:100], data[100:])]
    assert frames_in(trace(*lines)) == [[AWKWARD]]


@pytest.mark.parametrize(
    ("first", "second", "pause"),
    [
        ("", "", None),
        ("812   ", "812   ", None),
        ("[pid   812] 23:59:59.500000 ", "[pid   812] 00:00:01.000000 ", 1.5),
        ("812<ZMQbg/IO/0> 10:00:00 ", "812<ZMQbg/IO/0> 10:00:02 ", 2),
        ("     0.500000 ", "     0.250000 ", 0.25),
        ("812        0.500000 ", "812        0.250000 ", 0.25),
        ("1800000000.5 [00007f3a2c1e] ", "1800000002.5 [00007f3a2c1e] ", 2),
    ],
)
def test_what_options_put_before_a_call(first, second, pause):
    text = f"strace: Process 812 attached\n{first}{ASKED} <0.000031>\n{second}{ANSWERED}\n"
    for data in text.encode(), text.replace("\n", "\r\n").encode("utf-16"):
        entries, _ = analyse(data)
        assert (entries[1].reply_to, entries[1].latency) == (1, pause)


def test_a_short_write_counts_only_what_was_taken():
    data = framed(FLUSH)
    refused = call("sendto", INPUT, data, size="-1 EAGAIN (Resource temporarily unavailable)")
    lines = call("sendto", INPUT, data, size=5), refused, call("sendto", INPUT, data[5:])
    assert frames_in(trace(*lines)) == [[FLUSH]]


def test_vectors_peeks_and_files():
    first, second = map(in_hex, (framed(FLUSH)[:9], framed(FLUSH)[9:]))
    vector = f'[{{iov_base="{first}", iov_len=9}}, {{iov_base="{second}", iov_len=99}}]'
    size = len(framed(FLUSH))
    lines = [
        f"writev({INPUT}, {vector}, 2) = {size}",
        f'sendmsg({INPUT}, {{msg_name={{sun_path="/x"}}, msg_iov={vector}}}, 0) = {size}',
        ANSWERED.replace(", 0, NULL", ", MSG_PEEK, NULL"),
        call("write", "3</tmp/copy>", framed(FLUSH)),
        call("read", "4", framed(FLUSH)),
    ]
    assert frames_in(trace(*lines)) == [[FLUSH]] * 2


def test_a_reply_on_another_thread_does_not_overtake_its_unfinished_request():
    start, _, result = ASKED.rpartition(")")
    before, _, after = ANSWERED.partition(', "')
    lines = [
        f"1 {start} <unfinished ...>",
        f"2 {before},  <unfinished ...>",
        f'2 <... recvfrom resumed>"{after}',
        f"1 <... sendto resumed>){result}",
    ]
    assert frames_in("\n".join(lines).encode()) == [[FLUSH], [FLUSHED]]


def test_arguments_with_their_names():
    """As strace 7.2 prints them with -N."""
    asked, answered = (f'"{in_hex(framed(each))}"' for each in (FLUSH, FLUSHED))
    size, flags = len(framed(FLUSH)), "flags=0, src_addr=NULL, addrlen=NULL"
    lines = [
        f"sendto(sockfd={INPUT}, buf={asked}, len={size}, {flags}) = {size}",
        f"writev(fd={INPUT}, iov=[{{iov_base={asked}, iov_len={size}}}], iovcnt=1) = {size}",
        f"recvfrom(sockfd={OUTPUT} <unfinished ...>",
        f"<... recvfrom resumed>, buf={answered}, len=8192, {flags}) = {len(framed(FLUSHED))}",
    ]
    assert frames_in(trace(*lines)) == [[FLUSH], [FLUSH], [FLUSHED]]


def test_a_trace_of_both_ends_has_each_message_once():
    lines = [
        ASKED,
        call("recvfrom", "3<UNIX-STREAM:[12->11]>", framed(FLUSH)),
        call("sendto", "4<UNIX-STREAM:[22->21]>", framed(FLUSHED)),
        ANSWERED,
    ]
    assert frames_in(trace(*lines, *lines)) == [[FLUSH], [FLUSHED]] * 2


def test_strings_that_were_cut_short_are_reported_and_blame_no_peer():
    data = framed(AWKWARD)
    cut = call("sendto", INPUT, data[:32], size=len(data), dots="...")
    entries, findings = analyse(trace(cut, ASKED, ANSWERED))
    assert ([each.message.frames for each in entries], rules(findings)) == (
        [[FLUSH], [FLUSHED]],
        [],
    )
    assert any("cut 1 string short at 32 bytes" in each.text for each in findings)


def test_a_cut_line_is_a_gap():
    begun = call("sendto", INPUT, framed(FLUSH) + framed(FLUSH)[:9])
    capture = Capture(trace(begun, ASKED[:70], ASKED))
    _, second = capture
    assert (second.frames, [each.kind for each in second.changes]) == ([FLUSH], ["gap"])
    assert "gap" in rules(capture.findings, faults=False)


@pytest.mark.parametrize("result", ["0", "-1 ECONNRESET (Connection reset by peer)"])
def test_an_engine_hangs_up(result):
    capture = Capture(trace(ANSWERED, call("recvfrom", OUTPUT, b"", size=result)))
    ((message),) = capture
    assert (message.address, message.peer) == ("ipc:///run/out", "socket:22")
    assert [each.kind for each in capture._coverage.last_changes] == ["closed"]


def test_a_descriptor_is_used_again():
    opening = b.greeting() + b.ready(b"PUSH")
    lines = [call("recvfrom", "7", opening + framed(FLUSHED))] * 2
    capture = Capture(trace(*lines))
    assert ([each.frames for each in capture], capture.findings) == ([[FLUSHED]] * 2, [])


@pytest.mark.parametrize("name", ["vllm_ipc", "vllm_ipc_plain", "vllm_ipc_stopped"])
def test_the_real_vllm(name):
    entries, findings = analyse(CAPTURES / f"{name}.strace")
    assert entries[0].tag == "EngineCoreRequest"
    assert [each.error for each in entries] == [None] * len(entries)
    assert len([each for each in entries if each.reply_to]) == 3
    assert rules(findings) == (["missing-replies"] if name.endswith("stopped") else [])
