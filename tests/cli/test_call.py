import json
from dataclasses import dataclass

import pytest

import ts_wire as w
from tests.client.http.mocks import Servers
from tests.transport.support import link_flags, simulate
from ts_wire.cli.main import main
from ts_wire.messages.control_families import Method
from ts_wire.protocol.methods import METHODS
from ts_wire.transport import Addresses, gateway_handshake_address

NOWHERE = ["--handshake", "tcp://127.0.0.1:*"]


@pytest.fixture(params=["internal", "gateway"])
def addresses(request, tmp_path, monkeypatch):
    # Relative paths, since an ipc path holds only about 100 bytes.
    monkeypatch.chdir(tmp_path)
    return Addresses("ipc://in", "ipc://out", "ipc://door" if request.param == "gateway" else None)


@pytest.fixture
def engines(addresses):
    with simulate(addresses, ranks=2) as engines:
        yield engines


@pytest.fixture
def call(addresses, engines, capsys):
    def call(operation, *words):
        status = main(["call", operation, *link_flags(addresses), "--engines", "2", *words])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return call


def test_each_reply_is_printed(call, engines, addresses):
    fields = ["model_path=/a=b", "weight_version=400", "flush_cache=false", "load_format=null"]
    status, replies, _ = call("update_weights_from_disk", *fields)
    assert (status, [reply["message"] for reply in replies]) == (0, ["loaded version 400"] * 2)
    assert engines.received[0][1] == w.UpdateWeightFromDiskReqInput(
        model_path="/a=b", weight_version="400", flush_cache=False
    )
    if addresses.handshake:
        assert [reply["engine_index"] for reply in replies] == [0, 1]
    _, replies, _ = call("GetInternalStateReq")
    assert [reply["internal_state"]["weight_version"] for reply in replies] == ["400"] * 2


def test_a_refusal_is_status_1(call, engines):
    engines.refuse("release_memory_occupation", "\x1b[2Jbusy", rank=1)
    status, replies, _ = call("release_memory_occupation", 'tags=["kv_cache"]')
    assert status == 1
    assert {reply["message"] or "" for reply in replies} == {"", "\x1b[2Jbusy"}


def test_a_death_is_status_1_with_the_replies_so_far(call, engines):
    engines.die("flush_cache", rank=1)
    status, replies, err = call("flush_cache")
    # The death ends the call, and may be noticed before the other rank has answered.
    assert (status, len(replies)) in [(1, 1), (1, 0)]
    assert f"{len(replies)} of 2 replies" in err


@pytest.mark.parametrize("addresses", ["gateway"], indirect=True)
def test_any_method_can_be_called_unchecked(call):
    status, replies, _ = call("reload_forward", "--unchecked", "depth=3")
    assert status == 1 and "unknown operation 'reload_forward'" in replies[0]["message"]


def test_no_engine_comes(capsys):
    assert main(["call", "flush_cache", *NOWHERE, "--timeout", "0.01"]) == 1
    assert "0 of 1 engines registered" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["flush", *NOWHERE], "nearest known one is 'flush_cache'"),
        (["pause_generation", "mod=wait", *NOWHERE], "nearest known one is 'mode'"),
        (["pause_generation", "mode=nap", *NOWHERE], "PauseSchedulerReqInput.mode"),
        (["pause_generation", "wait", *NOWHERE], "FIELD=VALUE"),
        (["update_weights_from_disk", *NOWHERE], "model_path: a required field is missing"),
        (["release_memory_occupation", "tags=[a", *NOWHERE], "as JSON"),
        (["flush_cache"], "give --handshake"),
        (["flush_cache", "--input", "ipc://x"], "both --input and --output"),
        (["flush_cache", "--handshake", "5557"], "tcp://HOST:PORT"),
        (["flush_cache", "--worker-url", "http://x"], "a worker URL looks like"),
        (["flush_cache", "--engines", "0", *NOWHERE], "engines must be"),
    ],
)
def test_wrong_usage(words, reason, capsys):
    assert main(["call", *words]) == 2
    assert reason in capsys.readouterr().err


def test_the_handshake_port_of_a_worker_url():
    # FNV-1a's published test vector for "a".
    assert (
        gateway_handshake_address("ipc://a")
        == f"tcp://127.0.0.1:{20000 + 0xAF63DC4C8601EC8C % 10000}"
    )


@dataclass(slots=True, kw_only=True)
class RetuneReqOutput(w.ControlOutput):
    success: bool


@dataclass(slots=True, kw_only=True)
class RetuneReqInput(w.ControlRequest[RetuneReqOutput]):
    __methods__ = (Method("retune", defaults={"depth": 3}, spellings={"label": "name"}),)

    depth: int = 1
    label: str


def test_a_new_operation_is_known_from_its_declaration(monkeypatch):
    # That table is derived from the protocol's own classes, which a test cannot add to.
    monkeypatch.setitem(METHODS, "retune", RetuneReqInput)
    with Servers() as servers:
        [engine] = servers.frontends(1)
        assert main(["call", "retune", "name=7", "--url", engine.url]) == 0
    assert engine.posts == [("retune", {"depth": 3, "name": "7"})]
