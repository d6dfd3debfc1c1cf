"""`Wire` classes in a source tree, and what cannot be read in one."""

import dataclasses
import itertools
import json

import pytest

from tests.cli.running import run
from tests.schema.support import write_tree
from tests.support import ROOT
from ts_wire import schema

JOIN = """
from dataclasses import dataclass
{imports}
raise SystemExit("imported")
@dataclass(kw_only=True)
class Join({base}):
    {first}: int
    {second}: int
"""


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("from ts_wire import Wire", "Wire"),
        ("from ts_wire import *", "Message"),
        ("import ts_wire as w", "w.Wire, layout='tagged', tag='join'"),
        ("import ts_wire", "ts_wire.FlushCacheReqInput"),
        ("from ts_wire.wire import Wire as Base", "Base"),
        ("from .bases import Trainer", "Trainer"),
    ],
)
def test_two_ints_that_swap_places_are_breaking(tmp_path, imports, base):
    bases = "import ts_wire\nclass Trainer(ts_wire.Wire, layout='tagged', family=True): pass"
    for name, first, second in ("old", "rank", "size"), ("new", "size", "rank"):
        text = JOIN.format(imports=imports, base=base, first=first, second=second)
        write_tree(tmp_path / name, {"__init__.py": "", "bases.py": bases, "join.py": text})
    result = run("schema", "check", tmp_path / "new", "--against", tmp_path / "old")
    assert (result.status, result.err) == (1, "")
    assert [line.split(":")[0] for line in result.out.splitlines()[:-1]] == [
        "breaking field-moved Join.rank",
        "breaking field-moved Join.size",
    ]


def test_our_own_source_reads_as_its_classes_do():
    exported, current = schema.export(ROOT / "ts_wire/messages"), schema.current()
    assert (schema.compare(current, exported), exported.remarks) == ([], ())
    for name, struct in current.messages.items():
        undocumented = [dataclasses.replace(field, doc="") for field in struct.fields]
        assert list(exported.messages[name].fields) == undocumented


KNOWN = "import msgspec, ts_wire, other\nclass Known(msgspec.Struct): pass\n"


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        (
            "def make():\n  if x:\n    class M(msgspec.Struct): pass",
            "M: not read: it is declared in",
        ),
        ("class A:\n  def f(self):\n    class M(ts_wire.Wire): pass", "M: not read: it is decl"),
        ("for n in 1, 2:\n  class M(msgspec.Struct): pass", "M: not read: it is declared inside"),
        ("M = msgspec.defstruct('M', ['a'])", "m.py:3: not read: structs that a call makes"),
        ("M = make_dataclass('M', ['a'], bases=(ts_wire.Wire,))", "structs that a call makes"),
        ("class M(other.Base, tag=True): pass", "its base other.Base is not in the source"),
        ("class M(other.Base):\n  a: int", "its base other.Base is not in the source"),
        ("class M(base_for(2)):\n  a: int", "its base base_for(2) is not in the source"),
        ("if x:\n  class M(Known): pass\nelse:\n  class M(Known): pass", "a condition chooses"),
        ("class M(Known):\n  if x:\n    a: int", "M: a is under a condition"),
        ("class M(ts_wire.Wire):\n  a: int", "M: it has fields but no @dataclass"),
        ("class M(ts_wire.Wire, layout=choose()): pass", "layout=choose() is only known at run"),
    ],
)
def test_what_cannot_be_read_is_reported(tmp_path, text, remark):
    (only,) = schema.export(write_tree(tmp_path, {"m.py": KNOWN + text}) / "m.py").remarks
    assert remark in only


def test_check_says_what_it_could_not_read(tmp_path):
    path = write_tree(tmp_path, {"m.py": KNOWN + "M = msgspec.defstruct('M', [])"}) / "m.py"
    (only,) = schema.export(path).remarks
    result = run("schema", "check", path, "--against", "release-0.1.1")
    assert "; 1 part of the sources was not read for certain" in result.out.splitlines()[-1]
    assert only in result.err
    assert json.loads(run("schema", "check", path, "--json").out)["unread"] == [only]


def test_a_source_with_nothing_readable_says_why(tmp_path):
    write_tree(tmp_path, {"m.py": "from other import Base\nclass M(Base, array_like=True): pass"})
    with pytest.raises(schema.SourceError, match=r"M: not read: .* other\.Base is not in the"):
        schema.export(tmp_path)


def test_links_that_are_not_followed_are_reported(tmp_path):
    source = write_tree(tmp_path / "source", {"m.py": KNOWN, "inner/empty.py": ""})
    (source / "gone.py").symlink_to(tmp_path / "absent")
    (source / "outside").symlink_to(write_tree(tmp_path / "elsewhere", {"n.py": KNOWN}))
    (source / "inside").symlink_to(source / "inner")
    remarks = schema.export(source).remarks
    assert [remark.split(":")[0] for remark in remarks] == ["source/gone.py", "source/outside"]


def test_ordinary_classes_get_no_remark(tmp_path):
    text = (
        "import enum, torch\nclass Net(torch.nn.Module):\n  a: int\nclass Runner(other.Base): pass"
    )
    assert schema.export(write_tree(tmp_path, {"m.py": KNOWN + text})).remarks == ()


OPTIONS = ["", "layout='array'", "layout='tagged'", "layout='map'", "layout='map', tag='t'"]
OPTIONS += ["layout='map', family=True", "layout='map', tag_field='op', omit_defaults=True"]


def test_options_are_inherited_as_wire_does_it(tmp_path):
    text, children = "import ts_wire\n", []
    for number, (first, second) in enumerate(itertools.product(OPTIONS, OPTIONS[:5])):
        text += f"class Base{number}(ts_wire.Wire, {first}): pass\n"
        second = second.replace("'t'", "'u'")
        text += f"class Child{number}(Base{number}, {second}): pass\n"
        children.append(f"Child{number}")
    exec(text, declared := {"__name__": __name__})
    exported = schema.export(write_tree(tmp_path, {"m.py": text}))
    for name in children:
        assert exported.messages[name] == schema.from_classes(declared[name]).messages[name]
