"""What `tap` and `record` share: live findings, the table, /health and /metrics."""

import argparse
import contextlib
import http.client
import io
import json
import re
import socket
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ts_wire as w
from tests.capture.builders import analyse, rules
from tests.cli.running import run
from tests.transport.support import PATIENCE
from ts_wire.capture import CapturedMessage
from ts_wire.capture.message import ConnectionChange
from ts_wire.cli.live import probe, watcher
from ts_wire.cli.main import main
from ts_wire.protocol.rows import slim_batch

START, RID = 1.8e9, "a-private-id"


class Live:
    """A watcher that is fed by hand, with times counted from `START`."""

    process = None

    def __init__(self, stack, *words):
        parser = argparse.ArgumentParser()
        watcher.add_arguments(parser)
        self.watcher = stack.enter_context(watcher.Watcher(parser.parse_args(words), "still there"))

    def request(self, time, engine=0, rid=RID):
        params = w.SamplingParams(max_new_tokens=1000)
        job = w.TokenizedGenerateReqInput(
            rid=rid, input_ids=[31337], sampling_params=params, stream=True
        )
        self._observe([b"\0", job.encode()], time, "input", "frontend", engine)

    def tokens(self, time, count, so_far, engine=0, rid=RID):
        batch = slim_batch([w.OutputRow(rid, [5] * count, "", 1, so_far, 0, [], [])])
        batch.engine_index = engine
        self._observe([batch.encode()], time, "output", "engine", engine)

    def wait_until(self, time, *changes):
        self.watcher.advance(START + time, changes)

    def get(self, path):
        place = self.watcher._probe.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(place, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        status, text = self.get("/metrics")
        assert (status, RID in text, "31337 " in text) == (200, False, False)
        families = text_string_to_metric_families(text)
        samples = (each for family in families for each in family.samples)
        return {(each.name, *sorted(each.labels.items())): each.value for each in samples}

    def _observe(self, frames, time, socket, *context):
        message = CapturedMessage(frames, START + time, socket, *context)
        if self.process is not None:
            message.address = f"ipc://{socket}"
            joined = ConnectionChange("joined", message.time, socket, message.address)
            message.changes = [joined._replace(process=self.process)]
        self.watcher.observe(message)
        self.wait_until(time)


@pytest.fixture
def live():
    with contextlib.ExitStack() as stack:
        yield lambda *words: Live(stack, *words)


def of_engine(name, engine, *more):
    return f"ts_wire_engine_{name}", ("engine", str(engine)), ("frontend", "1"), *more


def test_a_stall_is_told_when_it_arises_and_when_it_clears(live, capsys):
    it = live("--serve", "127.0.0.1:0", "--json", "--patience", "5")
    assert it.get("/health") == (200, "no engine was heard, so its state cannot be told\n")
    it.request(0)
    it.request(0, engine=1, rid="other")
    for second in range(1, 6):
        it.tokens(second - 0.5, 10, 10 * second, engine=1, rid="other")
    assert (it.get("/health")[0], capsys.readouterr().out) == (200, "")

    it.tokens(5.5, 10, 60, engine=1, rid="other")
    (raised,) = map(json.loads, capsys.readouterr().out.splitlines())
    assert [raised[key] for key in ("event", "time", "is_fault", "engine")] == [
        *("raised", START + 5.5, True, 0)
    ]
    status, reason = it.get("/health")
    assert (status, reason.startswith("engine 0 is stalled: "), RID in reason) == (503, True, False)
    metrics = it.metrics()
    assert metrics["ts_wire_healthy",] == 0
    assert metrics[of_engine("state", 0, ("state", "stalled"))] == 1
    assert metrics[of_engine("state", 1, ("state", "stalled"))] == 0
    assert metrics[of_engine("running_requests", 0)] == 1
    assert metrics[of_engine("tokens_total", 1)] == 60
    assert metrics[of_engine("tokens_per_second", 1)] == 10
    assert metrics["ts_wire_findings_total", ("rule", raised["rule"]), ("severity", "fault")] == 1

    it.tokens(7, 1, 1)
    cleared = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (cleared["event"], cleared["text"]) == ("cleared", raised["text"])
    assert (it.get("/health")[0], it.metrics()["ts_wire_healthy",]) == (200, 1)
    assert it.watcher.finish() == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["state"] == "working"


def test_the_file_shows_a_stall_and_a_death_while_it_is_being_written(live, tmp_path, capsys):
    it = live("--quiet")
    it.watcher.record_to(tmp_path / "run")
    it.request(0)
    it.tokens(0.1, 1, 1)
    it.wait_until(11)
    assert re.fullmatch(r"[\d-]+ [\d:]+ fault: .*\[engine-stalled\]\n", capsys.readouterr().out)
    assert "engine-stalled" in rules(analyse(tmp_path / "run")[1])
    it.wait_until(12, ConnectionChange("closed", START + 12, "output", engine=0))
    it.wait_until(20)
    assert it.watcher.finish() == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("at the end, engine 0 is gone")
    assert (
        run("inspect", tmp_path / "run")
        .out.splitlines()[-1]
        .startswith("at the end, engine 0 is gone")
    )


@pytest.mark.parametrize("is_end_told", [True, False])
def test_a_later_process_takes_the_place_of_one_that_has_ended(is_end_told, live, capsys):
    it = live("--serve", "127.0.0.1:0", "--json")
    it.process = 7
    it.request(0)
    it.tokens(0.1, 1, 1)
    it.wait_until(11)
    if is_end_told:
        it.wait_until(12, ConnectionChange("closed", START + 12, process=7))
        it.wait_until(60)
    assert it.get("/health")[0] == 503
    it.process = 8
    it.request(61)
    it.tokens(62, 1, 1)
    assert it.get("/health") == (200, "engine 0 is working\n")
    assert it.watcher.finish() == 1
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    stalls = [each for each in lines if each.get("rule") == "engine-stalled"]
    assert [(each["event"], each["frontend"]) for each in stalls] == [
        *(("raised", 1), ("cleared", 1), ("final", 1))
    ]


def test_health_is_not_claimed_from_an_old_overview_or_for_an_ended_process(live):
    it = live("--serve", "127.0.0.1:0", "--quiet")
    it.watcher.advance(START, lag=probe.STALE_SECONDS + 1)
    assert it.get("/health")[0] == 503
    it.watcher.finish("process 7 has ended")
    assert it.get("/health") == (503, "process 7 has ended\n")
    assert it.get("/other")[0] == 404


def test_the_engines_with_series_are_bounded_and_those_in_trouble_come_first(live, monkeypatch):
    monkeypatch.setattr(probe, "MOST_ENGINES", 3)
    it = live("--serve", "127.0.0.1:0", "--quiet")
    for engine in range(9, -1, -1):
        it.request(0 if engine == 9 else 8, engine, rid=str(engine))
    it.wait_until(11)
    assert {key[1][1] for key in it.metrics() if key[0].startswith("ts_wire_engine")} == {*"901"}


@pytest.mark.parametrize("colours", [True, False])
def test_a_terminal_gets_the_table_and_on_request_the_messages(colours, live, monkeypatch):
    class Tty(io.StringIO):
        def isatty(self):
            return True

    def shown(*words):
        monkeypatch.setattr(sys, "stdout", Tty())
        it = live(*words)
        it.request(0, engine=3)
        it.tokens(1, 30, 30, engine=3)
        it.wait_until(2)
        it.watcher.finish()
        return re.sub(r"\x1b\[[\d;?]*\w", "", sys.stdout.getvalue())

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("NO_COLOR", "" if colours else "1")
    table, messages = shown(), shown("--messages")
    assert re.search(r"STATE +RUNNING +TOKENS/S +LAST OUTPUT +CALLS", table)
    assert re.search(r"\n +1 +3 +working +1 +15\.0 +1\.00 s ago +0 *\n", table)
    assert (RID in table.partition("remark")[0], RID in messages, "STATE" in messages) == (
        False,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--serve", "9400"], "expected HOST:PORT"),
        (["--serve", "http://localhost:9400"], "expected HOST:PORT"),
        (["--serve", "127.0.0.1:TAKEN"], "cannot serve at 127.0.0.1:"),
        (["--serve", "127.0.0.1:0", "--max-size", "1M"], "give a FILE"),
        ([], "give a FILE"),
        (["--serve", "127.0.0.1:0", "--json", "--messages"], "--messages goes with neither"),
        (["--pid", "", "run"], "expected the number of a process"),
    ],
)
def test_wrong_usage(words, said, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [word.replace("TAKEN", str(taken.getsockname()[1])) for word in words]
        with pytest.raises(SystemExit, match=r"^2$"):
            sys.exit(main(["record", "--pid", "99999999", *words]))
    assert said in capsys.readouterr().err
