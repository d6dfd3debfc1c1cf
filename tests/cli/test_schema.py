import json

import pytest

from tests.support import ROOT
from ts_wire import schema
from ts_wire.cli.main import main

SOURCE = """
import msgspec
class JoinReqInput(msgspec.Struct, tag=True, array_like=True):
    {}: int
    {}: int
    device: Unknown = None
"""


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["schema", *map(str, words)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def engines(tmp_path):
    paths = [tmp_path / version / "engine.py" for version in ("old", "new")]
    for path, order in zip(paths, [("rank", "size"), ("size", "rank")], strict=True):
        path.parent.mkdir()
        path.write_text(SOURCE.format(*order))
    return paths


def test_show_lists_every_message(run):
    status, out, _ = run("show")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[1:]] == list(schema.current().messages)
    replies = schema.current().unions["ControlOutput"]
    assert len(run("show", "ControlOutput")[1].splitlines()) == 1 + len(replies)


def test_show_one_message(run):
    lines = [" ".join(line.split()) for line in run("show", "ProfileReq")[1].splitlines()]
    assert {
        "direction: frontend to engine",
        "reply: ProfileReqOutput",
        "3 type ProfileReqType required",
        "ProfileReqType: START_PROFILE = 1, STOP_PROFILE = 2",
    } <= set(lines)


def test_show_another_revision(run):
    words = "show", "UpdateWeightFromDiskReqInput"
    assert "flush_cache" in run(*words)[1]
    assert "flush_cache" not in run(*words, "--schema", "release-0.1.1")[1]


def test_show_suggests_a_name(run):
    status, out, err = run("show", "ProfileRequest")
    assert (status, out) == (2, "")
    assert "'ProfileReq'" in err


def test_export_prints_the_file_and_keeps_remarks_out_of_the_way(run, engines):
    assert run("export") == (0, (ROOT / "schemas/revision-1.json").read_text("utf-8"), "")
    status, out, err = run("export", engines[0])
    assert (status, list(schema.loads(out).messages)) == (0, ["JoinReqInput"])
    assert err.startswith("remark: JoinReqInput.device: cannot resolve Unknown")


def test_check_fails_only_for_breaking_findings(run, engines, tmp_path):
    old, new = engines
    saved = tmp_path / "saved"
    saved.write_text(run("export", old)[1])
    assert run("check", old, "--against", saved)[0] == run("check", old)[0] == 0
    status, out, _ = run("check", new, "--against", saved)
    assert status == 1
    assert (
        f"breaking field-moved JoinReqInput.rank: its position is 1 in {saved} and 2 in {new}"
        in out
    )


def test_check_json(run, engines):
    status, out, _ = run("check", engines[1], "--against", engines[0], "--json")
    report = json.loads(out)
    assert (status, report["breaking"], report["other"]) == (1, True, str(engines[1]))
    assert "reads it as size" in report["findings"][0].pop("consequence")
    assert report["findings"][0] == {
        "rule": "field-moved",
        "message": "JoinReqInput",
        "field": "rank",
        "breaking": True,
    }


@pytest.mark.parametrize("name", ["absent.json", "absent.whl", "absent", "broken.json", "."])
def test_unreadable_source_is_status_2(run, tmp_path, name):
    (tmp_path / "broken.json").write_text("{")
    status, out, err = run("check", tmp_path / name)
    assert (status, out) == (2, "")
    assert (tmp_path / name).name in err
