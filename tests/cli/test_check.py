import shlex
import sys

import pytest

from tests.cli.running import run
from ts_wire.cli.main import main

ENGINE = f"exec {shlex.quote(sys.executable)} -m ts_wire engine"
GATEWAY = "--handshake", "tcp://127.0.0.1:*", "--start"
ON_GATEWAY = f"{ENGINE} --handshake $TS_WIRE_HANDSHAKE"


def test_a_kept_and_a_skipped_scenario():
    link = "--input", "tcp://127.0.0.1:*", "--output", "tcp://127.0.0.1:*"
    start = f"{ENGINE} --input $TS_WIRE_INPUT --output $TS_WIRE_OUTPUT --ranks 3"
    result = run("check", *link, "--start", start, "--only", "streaming, abort", "--skip", "abort")
    assert result.status == 0, result.out
    *lines, _, summary = result.out.splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [["kept", "streaming"], ["skipped", "abort"]]
    assert summary == "2 kept, 0 broken, 1 skipped (internal link, 3 ranks, revision-1)"


def test_json_has_the_breach_and_its_messages():
    start = f"{ON_GATEWAY} --refuse pause_generation=busy"
    result = run("check", *GATEWAY, start, "--only", "idle-pauses", "--json")
    [report] = result.objects
    assert (result.status, report["kept"], report["link"]) == (1, False, "gateway")
    [breach] = report["scenarios"][-1]["breaches"]
    assert breach["rule"] == "wrong-refusal"
    assert b"busy".hex() in breach["messages"][-1]["frames"][0]


def test_fuzzing_names_the_file_that_it_saved(tmp_path):
    start, path = f"{ON_GATEWAY} --die pause_generation", tmp_path / "failure.tswire"
    result = run("check", *GATEWAY, start, "--fuzz", 99, "--shrink-seconds", 0, "--save", path)
    assert result.status == 1
    assert "[engine-exit]" in result.out
    assert f"saved as {path}" in result.out


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--start", "exit 3"], 1, "ended with status 3"),
        (["--connect-timeout", "0.01"], 1, "no engine connected in 0.01 s"),
        (["--start", "exit 4", "--bind-after", "ready"], 1, "status 4: no line held 'ready'"),
        (["--bind-after", "ready"], 2, "needs a command"),
        (["--only", "sleeep"], 2, "'sleep'"),
        (["--seed", "1"], 2, "--seed needs --fuzz"),
        (["--fuzz", "0"], 2, "at least one sequence"),
        (["--fuzz", "1", "--kinds", "odd"], 2, "kind of message 'odd'"),
        (["--fuzz", "1", "--save", "/no/such/folder/x"], 2, "no writable folder"),
        (["--replay", "/no/such/file"], 2, "/no/such/file"),
        (["--engines", "0"], 2, "engines must be above 0"),
    ],
)
def test_what_cannot_work_says_why(words, status, cause):
    result = run("check", "--handshake", "tcp://127.0.0.1:*", *words)
    assert (result.status, result.out) == (status, "")
    assert cause in result.err


def test_the_help_warns_of_fuzzing(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    assert "may kill the engine" in capsys.readouterr().out
