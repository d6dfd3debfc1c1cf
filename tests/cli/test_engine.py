import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, Command, job, link_flags, load, tokens
from ts_wire import transport as t
from ts_wire.cli.main import main


def test_flags_set_the_model_and_the_faults():
    flags = ["--ranks", 2, "--first-index", 3, "--vocab-size", 5, "--max-model-len", 9]
    flags += ["--refuse", "flush_cache@4=a=b", "--delay", "update_weights_from_disk=0.01"]
    with (
        t.Client.gateway(engines=2) as client,
        Command("engine", *link_flags(client.addresses), *flags) as process,
    ):
        assert tokens(client.submit(job())) == [4] * 7
        for _ in range(2):
            replies = client.call("flush_cache").wait().replies
            assert [(each.engine_index, each.message) for each in replies] == [
                (3, None),
                (4, "a=b"),
            ]
        assert client.submit(load("1")).wait()
        process.stop()
        assert process.returncode == 0


def test_it_can_die_on_an_operation():
    with (
        t.Client.internal() as client,
        Command("engine", *link_flags(client.addresses), "--die", "flush_cache") as process,
    ):
        with pytest.raises(t.EngineDeadError):
            client.submit(w.FlushCacheReqInput()).wait()
        assert process.wait(PATIENCE) == 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--delay", "flush_cache"], "--delay takes OP[@RANK]=SECONDS"),
        (["--drop", "flush_cache@x"], "--drop takes OP[@RANK]"),
        (["--drop", "flush_cache@1"], "no rank 1"),
        (["--refuse", "flsh"], "unknown operation"),
        (["--ranks", "0"], "ranks must be"),
    ],
)
def test_wrong_usage(flags, reason, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["engine", "--handshake", "ipc://door", *flags]) == 2
    assert reason in capsys.readouterr().err
