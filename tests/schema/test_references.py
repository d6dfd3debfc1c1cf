"""`module:Name` in every command. msgspec, on the same classes, is the oracle."""

import json
import shutil
import subprocess
import sys

import jsonschema
import msgspec
import pytest

from tests.cli.running import run
from tests.schema import made_up
from tests.schema.support import write_tree
from tests.support import CAPTURES
from ts_wire import schema

MODULE = made_up.__name__
NAMES = ["Request", "Event", "Stopped", "Stamp", "Sampling", "Boxed", "Trainer"]
MESSAGE = {
    "struct": "import msgspec\nclass {}(msgspec.Struct, array_like=True):\n {}: int\n {}: int",
    "wire": "import dataclasses, ts_wire\n"
    "@dataclasses.dataclass\nclass {}(ts_wire.Message):\n {}: int\n {}: int",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder. What a test imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def decode(name, frames):
    payload, cls = bytes.fromhex(frames[0]), getattr(made_up, name)
    return cls.decode(payload) if name == "Trainer" else msgspec.msgpack.decode(payload, type=cls)


def test_an_import_and_the_source_give_one_description(tmp_path):
    exported = schema.export(shutil.copy(made_up.__file__, tmp_path))
    imported = schema.from_classes(made_up.Request, made_up.Stamp, made_up.Hooked, made_up.Trainer)
    findings = schema.compare(exported, imported)
    assert {(each.rule, each.message) for each in findings} == {
        ("message-on-one-side", "Base"),
        ("message-on-one-side", "Box"),
    }
    for name, struct in imported.messages.items():
        assert struct.fields == exported.messages[name].fields
    assert imported.remarks == ("Hooked.handle: cannot resolve Handle, so it is any",)
    assert str(imported.messages["Submit"].fields[0].type) == "int(ge=0, lt=64)"


@pytest.mark.parametrize(
    ("names", "first"),
    [
        ("Request", ["Submit", "Report"]),
        ("Base", ["Base", "Submit", "Report"]),
        ("Trainer", ["Save", "Quit"]),
        ("Stamp,Boxed", ["Stamp", "Box[Span]", "Span"]),
    ],
)
def test_export_has_what_was_named_first(names, first):
    result = run("schema", "export", f"{MODULE}:{names}")
    assert list(schema.loads(result.out).messages)[: len(first)] == first


@pytest.mark.parametrize("encoding", ["canonical", "varied"])
@pytest.mark.parametrize("name", NAMES)
def test_samples_are_read_by_the_classes_and_by_inspect(name, encoding):
    source = "--schema", f"{MODULE}:{name}"
    lines = run("sample", *source, "--count", 4, "--encoding", encoding).objects
    values = [decode(name, line["frames"]) for line in lines]
    assert len(values) == 4
    if encoding == "canonical" and name != "Trainer":
        assert {len(msgspec.msgpack.encode(each)) for each in values} == {
            len(line["frames"][0]) // 2 for line in lines
        }
    shown = run("inspect", "--json", *source, stdin="\n".join(line["frames"][0] for line in lines))
    assert (shown.status, shown.objects) == (0, [line["value"] for line in lines])
    again = run("encode", *source, stdin=shown.out).out.split()
    assert [decode(name, [each]) for each in again] == values


def test_the_json_schema_holds_for_tagged_maps():
    source = f"{MODULE}:Report,Event"
    document = json.loads(run("schema", "export", source, "--format", "json-schema").out)
    validator = jsonschema.Draft202012Validator(document)
    for line in run("sample", "--schema", source, "--sensible").objects:
        validator.validate(line["value"])


def test_damaged_samples_are_refused_by_msgspec():
    lines = run("sample", "--schema", f"{MODULE}:Submit", "--encoding", "damaged", "--count", 20)
    assert len(lines.objects) == 20
    for line in lines.objects:
        with pytest.raises((msgspec.DecodeError, UnicodeDecodeError)):
            decode("Submit", line["frames"])


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (["Submit", 64, [1], {}], "Submit.rank: expected a number <= 63, got 64"),
        (["Report", [{"type": "started", "worker": 1}], ["a", "b"], b""], "events[0].worker"),
    ],
)
def test_inspect_holds_a_message_to_its_types(message, fault):
    result = run("inspect", "--schema", f"{MODULE}:Request", msgspec.msgpack.encode(message).hex())
    assert result.status == 1
    assert fault in result.out


@pytest.mark.parametrize("name", ["ts_wire:TokenizedGenerateReqInput", f"{MODULE}:Request"])
def test_messages_that_were_not_named_are_read_as_usual(name):
    words = "inspect", "--json", CAPTURES / "gateway.pcap"
    assert run(*words, "--schema", name) == run(*words)


@pytest.mark.parametrize("kind", MESSAGE)
def test_check_imports_from_the_current_folder(tmp_path, kind):
    old, new = MESSAGE[kind].format("Join", "a", "b"), MESSAGE[kind].format("Join", "b", "a")
    write_tree(tmp_path, {"old.py": old, "new.py": new + "\nprint('loaded')"})
    # As the installed command starts: without the current folder on the path.
    program = "import sys; del sys.path[0]; from ts_wire.cli.main import main; sys.exit(main())"
    words = ["schema", "check", "new:Join", "--against", "old:Join", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (1, b"loaded\n")
    assert [each["rule"] for each in json.loads(done.stdout)["findings"]] == ["field-moved"] * 2


def test_the_two_classes_that_were_named_are_compared_whatever_their_names(folder):
    text = MESSAGE["struct"]
    write_tree(
        folder, {"both.py": text.format("V1", "a", "b") + "\n" + text.format("V2", "b", "a")}
    )
    assert (
        "breaking field-moved V1.a" in run("schema", "check", "both:V2", "--against", "both:V1").out
    )


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("absent.inner:M", "there is no module 'absent' in the current folder"),
        ("fine:Jion", "fine has no 'Jion'; the nearest known one is 'Join'"),
        ("fine:msgspec", "expected a msgspec Struct, a dataclass, a Wire class or family"),
        ("fine.py:Join", "with a module's name rather than its path"),
        ("fine:", "expected module:Name"),
        ("needy:M", "importing needy raised ModuleNotFoundError: No module named 'a_gpu' ("),
        ("quits:M", "importing quits raised SystemExit: 3"),
        ("wrong:Empty", "the family Empty has no variants"),
        ("wrong:M", "M.a: the codec cannot carry complex"),
    ],
)
@pytest.mark.parametrize("command", ["inspect 90 --schema", "sample --schema", "schema export"])
def test_a_wrong_reference_is_wrong_usage(folder, command, reference, reason):
    wrong = """
        import dataclasses, ts_wire
        class Empty(ts_wire.Wire, layout="tagged", family=True): pass
        @dataclasses.dataclass
        class M(ts_wire.Wire):
            a: complex
    """
    fine = MESSAGE["struct"].format("Join", "a", "b")
    files = {"fine.py": fine, "needy.py": "import a_gpu", "quits.py": "raise SystemExit(3)"}
    write_tree(folder, files | {"wrong.py": wrong})
    result = run(*command.split(), reference)
    assert (result.status, result.out) == (2, "")
    assert reason in result.err


def test_sample_says_what_it_cannot_make(folder):
    text = "import msgspec\nclass Secret: pass\nclass M(msgspec.Struct):\n a: Secret"
    write_tree(folder, {"hooked.py": text})
    result = run("sample", "--schema", "hooked:M")
    assert result.status == 2
    assert "cannot sample M: only its program's hooks know Secret" in result.err
