"""The released scheduler passes the scenarios, and the fuzzer finds what kills it."""

import shlex

from tests.peers import engines
from ts_wire import TokenizedGenerateReqInput
from ts_wire.capture import Capture
from ts_wire.testing import EngineCheck
from ts_wire.testing.check.reading import request_in

PATIENCE = {"timeout": 60, "connect_timeout": engines.STARTUP_SECONDS}


def names_of(report, status):
    return {verdict.name for verdict in report.verdicts if verdict.status == status}


def assert_dies_of_a_job(report, *, is_gateway):
    verdict = report.verdicts[-1]
    assert [breach.rule for breach in verdict.breaches] == ["engine-exit"], str(report)
    sent = [each.frames for each in Capture(verdict.recording) if each.sender == "frontend"]
    assert TokenizedGenerateReqInput in [type(request_in(each, is_gateway)) for each in sent]


def test_two_ranks_on_the_internal_link(tmp_path):
    with (
        engines.tokenspeed("schedulers", ranks=2) as engine,
        EngineCheck.internal(**engine.addresses(), **PATIENCE) as check,
    ):
        report = check.run()
        assert report, str(report)
        assert (report.ranks, report.revision) == (2, "release-0.1.1")
        assert names_of(report, "skipped") == {"registration", "malformed-input", "calls-by-name"}
        report = check.fuzz(40, kinds=["sensible"], save=tmp_path / "sensible.tswire")
        assert report, str(report)


def test_headless_on_the_gateway_link_and_its_death_by_fuzzing(tmp_path):
    with EngineCheck.gateway(**PATIENCE) as check:
        port = check.addresses.handshake.rpartition(":")[2]
        with engines.tokenspeed("headless", "--data-parallel-rpc-port", port):
            report = check.run()
            assert report, str(report)
            assert (report.ranks, report.revision) == (1, "release-0.1.1")
            assert names_of(report, "kept") >= {"stop-token", "logprobs", "malformed-input"}
            report = check.fuzz(1000, seed=1, save=tmp_path / "killer.tswire")
    assert_dies_of_a_job(report, is_gateway=True)


def test_a_restarted_scheduler_dies_of_the_saved_sequence(tmp_path, monkeypatch):
    for name, value in engines.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    port = engines.free_port(250)
    start = shlex.join(engines.command("run_tokenspeed.py", "schedulers", "--port", port))
    addresses = {
        "input": f"tcp://127.0.0.1:{port + 238}",
        "output": f"tcp://127.0.0.1:{port + 234}",
    }
    with EngineCheck.internal(
        **addresses, start=start, bind_after="ADDRESSES", **PATIENCE
    ) as check:
        # Each restart costs as much as the rest of the test, so nothing is shrunk.
        found = check.fuzz(50, seed=1, save=tmp_path / "killer.tswire", shrink_seconds=0)
        again = check.replay(tmp_path / "killer.tswire")
    for report in found, again:
        assert [breach.rule for breach in report.breaches] == ["engine-exit"], str(report)
