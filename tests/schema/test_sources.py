"""Finding an engine's files, and following names between them."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.schema.support import write_tree
from ts_wire import schema
from ts_wire.schema import limits
from ts_wire.schema.source import names, survey

BOOM = "raise SystemExit('imported')\n"
ENGINE = {
    "acme/__init__.py": BOOM,
    "acme/types.py": "from typing import List\nIds = List[int]\n" + BOOM,
    "acme/core/__init__.py": "from .base import BaseReq as Root\n" + BOOM,
    "acme/core/base.py": """
        import msgspec as ms
        class BaseReq(
            ms.Struct,  # see (elsewhere): here
            tag=True, array_like=True, kw_only=True,
        ):
            rid: str | None = None
    """,
    "acme/core/modes.py": "from enum import *\nclass Mode(Enum):\n    ON = auto()\n",
    "acme/ops/ping.py": """
        import acme.core.modes
        import torch
        from typing import TYPE_CHECKING
        from acme.core import Root as Parent
        from ..types import *
        try:
            from . import parts
        except ImportError:
            parts = None
        if TYPE_CHECKING:
            from acme.ops.parts import Part as Later
        class PingReqInput(Parent, kw_only=True):
            ids: Ids
            mode: acme.core.modes.Mode
            part: parts.Part
            later: "Later"
            data: torch.Tensor
    """,
    "acme/ops/parts.py": "from msgspec import Struct\nclass Part(Struct):\n    size: int\n",
    "acme/unrelated.py": "class Broken(object): !\n",
    "acme/tests/fakes.py": "import msgspec\nclass Fake(msgspec.Struct): pass\n",
}


def assert_is_the_engine(result):
    assert set(result.messages) == {"BaseReq", "PingReqInput", "Part"}
    assert [(each.name, str(each.type)) for each in result.messages["PingReqInput"].fields] == [
        ("rid", "str or nil"),
        ("ids", "list[int]"),
        ("mode", "Mode"),
        ("part", "Part"),
        ("later", "Part"),
        ("data", "tensor"),
    ]
    assert result.remarks == ()


@pytest.fixture
def project(tmp_path):
    return write_tree(tmp_path / "project" / "python", ENGINE)


@pytest.mark.parametrize("inner", ["..", ".", "acme"])
def test_tree(project, inner):
    assert_is_the_engine(schema.export(project / inner))


def test_copy_of_a_package_under_another_name(project):
    assert_is_the_engine(schema.export((project / "acme").rename(project / "copy")))


def test_part_of_a_package_still_sees_the_rest(project):
    (project / "acme/ops/__init__.py").touch()
    for part in "acme/ops", "acme/ops/ping.py":
        result = schema.export(project / part)
        assert set(result.messages) == {"PingReqInput", "Part"}
        assert result.messages["PingReqInput"].fields[0].name == "rid"


@pytest.mark.parametrize(("form", "name"), [("zip", "acme-1.2-py3-none-any.whl"), ("gztar", None)])
def test_archive(project, tmp_path, form, name):
    archive = shutil.make_archive(str(tmp_path / "acme-1.2"), form, project)
    result = schema.export(shutil.move(archive, tmp_path / name) if name else archive)
    assert_is_the_engine(result)
    assert result.name == "acme 1.2"


def test_installed_package_is_not_imported(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    assert_is_the_engine(schema.export("acme"))
    assert set(schema.export("acme.core.base").messages) == {"BaseReq"}
    assert "acme" not in sys.modules


def test_large_source_parses_only_what_messages_need(project, monkeypatch):
    settings = "import msgspec\nclass Settings{}(msgspec.Struct): pass\n"
    count = survey.MANY_FILES + 1
    write_tree(project, {f"acme/s{n}.py": settings.format(n) for n in range(count)})
    parsed, parse = set(), names.parse
    monkeypatch.setattr(names, "parse", lambda text, path: parsed.add(path) or parse(text, path))
    result = schema.export(project)
    assert set(result.messages) == {"BaseReq", "PingReqInput", "Part"}
    assert len(parsed) == 7
    assert "--all" in result.remarks[0]
    assert len(schema.export(project, everything=True).messages) == count + 3


def test_the_class_that_a_message_holds_keeps_a_shared_name(project):
    write_tree(project, {"acme/a.py": "import msgspec\nclass Part(msgspec.Struct):\n other: str"})
    messages = schema.export(project).messages
    assert [messages[name].fields[0].name for name in ("Part", "a.Part")] == ["size", "other"]


def test_tensors_with_an_extension_type_of_their_own_are_not_ours(project):
    write_tree(project, {"acme/hooks.py": "import msgspec\nEXT_TORCH_TENSOR = 2\n"})
    data = schema.export(project).messages["PingReqInput"].fields[-1]
    assert (str(data.type), data.unresolved) == ("any", ("torch.Tensor",))


def test_broken_file_of_messages_is_an_error_and_of_types_a_remark(project):
    write_tree(project, {"acme/types.py": "\nIds = ("})
    assert "python/acme/types.py:2: not valid Python" in schema.export(project).remarks[-1]
    write_tree(project, {"acme/ops/parts.py": ENGINE["acme/ops/parts.py"] + "!"})
    with pytest.raises(schema.SourceError, match=r"acme/ops/parts\.py:4: not valid Python"):
        schema.export(project)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_source_as_windows_saves_it(tmp_path, encoding):
    text = (
        f"# coding: {encoding.removesuffix('-sig')}\r\nimport msgspec as m\r\nBase = m.Struct\r\n"
    )
    (tmp_path / "m.py").write_bytes(f"{text}class M(Base):\r\n\ta: str = 'é'\r\n".encode(encoding))
    assert schema.export(tmp_path / "m.py").messages["M"].fields[0].default == "é"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("absent", None, "no such file, folder or installed package"),
        ("empty.py", b"", "declares no msgspec Struct"),
        ("cut.whl", b"PK\x03\x04", "not a folder, a Python file, a wheel or an sdist"),
        ("nul.py", b"class M(Struct): \0", "nul.py"),
        ("deep.py", b"class M(Struct): a: " + b"[" * 5000, "deep.py"),
        ("large.py", b" " * (limits.MAX_SOURCE_FILE_BYTES + 1), "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_source(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(schema.SourceError, match=reason):
        schema.export(tmp_path / name)


STRUCT = "import msgspec\nclass M(msgspec.Struct):\n    a: int\n"


def wheel_of(tmp_path, modules, method=zipfile.ZIP_DEFLATED):
    path = tmp_path / "acme-1.2-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", method) as wheel:
        for number, text in enumerate(modules):
            wheel.writestr(f"acme/m{number}.py", text)
    return path


def test_small_wheel_with_a_huge_module_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.delattr(names, "parse")
    wheel = wheel_of(tmp_path, [STRUCT + "a\n" * limits.MAX_MODULE_TOKENS])
    assert wheel.stat().st_size < 10_000
    with pytest.raises(schema.SourceError, match=r"m0\.py' is longer than the limit of 500,000"):
        schema.export(wheel)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("MAX_PARSED_TOKENS", "the files to parse are longer than the limit"),
        ("MAX_SURVEYED_NAMES", "more classes, bases and aliases than the limit"),
        ("MAX_SOURCE_BYTES", "more Python than the limit"),
    ],
)
def test_many_modules_are_refused_before_one_is_parsed(tmp_path, monkeypatch, limit, reason):
    monkeypatch.delattr(names, "parse")
    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(schema.SourceError, match=reason):
        schema.export(wheel_of(tmp_path, [STRUCT] * 51), everything=True)


def test_huge_module_that_holds_no_struct_is_not_in_the_way(tmp_path):
    wheel = wheel_of(tmp_path, [STRUCT, "a\n" * 2 * limits.MAX_MODULE_TOKENS])
    assert list(schema.export(wheel).messages) == ["M"]


def test_compression_with_no_bound_is_refused(tmp_path):
    with pytest.raises(schema.SourceError, match="is not deflated"):
        schema.export(wheel_of(tmp_path, [STRUCT], zipfile.ZIP_BZIP2))


def test_sdist_is_refused_at_the_header_of_a_huge_member(tmp_path):
    member = tarfile.TarInfo("weights.bin")
    member.size = limits.MAX_TAR_BYTES
    (tmp_path / "acme.tar").write_bytes(member.tobuf())
    with pytest.raises(schema.SourceError, match="unpacks to more than the limit of 2 GiB"):
        schema.export(tmp_path / "acme.tar")
