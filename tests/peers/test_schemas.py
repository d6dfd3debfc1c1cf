"""Exports of the released engine and of SGLang, from their wheels."""

import json
import os
import subprocess
import sys
import warnings
import zipfile

import msgspec
import pytest

from tests.peers import engines
from tests.schema.support import assert_agrees
from tests.support import ROOT
from ts_wire import schema

# SGLang's wheels are built for each Python and platform. Only their .py files are read.
WHEEL_OPTIONS = [
    *("--only-binary", ":all:", "--python-version", "3.11"),
    *("--platform", "manylinux_2_34_x86_64"),
]


def downloaded(name, version):
    folder = ROOT / "build" / "wheels"
    pattern = f"{name}-{version}-*.whl"
    if not any(map(zipfile.is_zipfile, folder.glob(pattern))):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", *WHEEL_OPTIONS]
        subprocess.run([*command, "-d", folder, f"{name}=={version}"], check=True, timeout=600)
    return next(folder.glob(pattern))


def ts_wire(*words, **options):
    command = [sys.executable, "-m", "ts_wire", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, **options)


@pytest.fixture(scope="session")
def tokenspeed():
    return downloaded("tokenspeed", "0.1.1")


@pytest.fixture(scope="session")
def sglang():
    return downloaded("sglang", "1.0.1")


@pytest.fixture(scope="session")
def sglang_schema(sglang, tmp_path_factory):
    path = tmp_path_factory.mktemp("schemas") / "sglang.json"
    result = ts_wire("schema", "export", sglang)
    assert result.returncode == 0, result.stderr
    path.write_text(result.stdout)
    return path


def test_export_agrees_with_msgspec(tokenspeed, engine):
    exported = schema.export(tokenspeed)
    classes = [
        value
        for value in vars(engine).values()
        if isinstance(value, type) and issubclass(value, msgspec.Struct)
    ]
    assert engine.TokenizedGenerateReqInput in classes
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for cls in classes:
            assert_agrees(exported, cls)
    assert exported.remarks == ()
    assert schema.export("tokenspeed").messages == exported.messages


def test_file_of_the_release_is_what_its_wheel_declares(tokenspeed):
    released, exported = schema.revision("release-0.1.1"), schema.export(tokenspeed)
    findings = schema.compare(released, exported)
    assert {each.rule for each in findings} == {"message-on-one-side"}
    bases = {"BaseReq", "BaseBatchReq", "EventBatch", "KVCacheEvent"}
    assert {each.message for each in findings} == bases


def test_release_passes_the_check_with_a_remark(tokenspeed):
    result = ts_wire("schema", "check", tokenspeed)
    assert result.returncode == 0, result.stdout
    assert "UpdateWeightFromDiskReqInput.flush_cache: tokenspeed 0.1.1 ignores it" in result.stdout
    assert "revision 1 cannot read" not in result.stdout


def test_release_with_two_fields_swapped_fails_the_check(tokenspeed, tmp_path):
    with zipfile.ZipFile(tokenspeed) as wheel:
        wheel.extractall(tmp_path)
    path = tmp_path / "tokenspeed/runtime/engine/io_struct.py"
    lines = path.read_text("utf-8").splitlines()
    first, second = lines.index("    rank_offset: int"), lines.index("    world_size: int")
    lines[first], lines[second] = lines[second], lines[first]
    path.write_text("\n".join(lines), "utf-8")
    result = ts_wire("schema", "check", tmp_path, "--json")
    assert result.returncode == 1
    findings = json.loads(result.stdout)["findings"]
    assert [(f["rule"], f["message"], f["field"]) for f in findings if f["breaking"]] == [
        ("field-moved", "InitWeightsUpdateGroupReqInput", "rank_offset"),
        ("field-moved", "InitWeightsUpdateGroupReqInput", "world_size"),
    ]


def test_export_of_sglang_covers_its_control_messages(sglang, sglang_schema):
    with zipfile.ZipFile(sglang) as wheel:
        lines = wheel.read("sglang/srt/managers/io_struct.py").decode().splitlines()
    declared = [line[6 : line.index("(")] for line in lines if "(BaseReq, " in line[6:]]
    declared = [name for name in declared if name.isidentifier()]
    assert len(declared) > 100
    exported = schema.load(sglang_schema)
    for name in declared:
        message = exported.messages[name]
        assert [each.name for each in message.fields[:2]] == ["rid", "http_worker_ipc"]
        assert exported.family().knows(name)
        assert name.startswith("Tokenized") or not any(f.unresolved for f in message.fields)
    assert exported.messages["LoadLoRAAdapterReqInput"].reply == "LoRAUpdateOutput"


def test_inspect_names_the_fields_of_sglang(sglang_schema):
    payload = msgspec.msgpack.encode(["FlushCacheReqOutput", None, None, False, "busy"]).hex()
    result = ts_wire("inspect", "--json", "--schema", sglang_schema, payload)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "_tag": "FlushCacheReqOutput",
        "rid": None,
        "http_worker_ipc": None,
        "success": False,
        "message": "busy",
    }
    assert payload in ts_wire("encode", "--schema", sglang_schema, input=result.stdout).stdout
    pause = msgspec.msgpack.encode(["PauseGenerationReqInput", None, None, "retract"]).hex()
    shown = ts_wire("inspect", "--schema", sglang_schema, pause).stdout
    assert any("mode" in line and "retract" in line for line in shown.splitlines())


def test_file_of_vllm_is_what_its_package_declares():
    (package,) = engines.PYTHON.parents[1].glob("lib/*/site-packages/vllm")
    assert schema.export(package).messages == schema.revision("vllm-0.35.0").messages


def test_the_engines_own_classes_are_described_sampled_and_fuzzed():
    """One process for both engines, since importing them takes most of the time."""
    command = [engines.PYTHON, "-m", "tests.peers.engine_classes"]
    # The engines' environment lacks ts_wire's dependencies and Hypothesis.
    ours = os.pathsep.join(filter(os.path.isdir, sys.path))
    environment = engines.ENVIRONMENT | {"TS_WIRE_PACKAGES": ours}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count(": fuzzed") == 4
