"""The native core as other builds get it: without CPython's internals, and on Arm."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT

NATIVE = ROOT / "ts_wire/codec/native"
INCLUDES = [f"-I{sysconfig.get_paths()['include']}", f"-I{NATIVE}"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "core.c"
    subprocess.run([sys.executable, "-m", "cython", NATIVE / "core.pyx", "-o", path], check=True)
    return path


@pytest.mark.parametrize(
    ("change", "uses_internals"),
    [
        ("", 1),
        ("#undef PyLong_SHIFT\n#define PyLong_SHIFT 15", 0),
        ("#undef PY_VERSION_HEX\n#define PY_VERSION_HEX 0x030F00A1", 0),
        ("#undef SIZEOF_VOID_P\n#define SIZEOF_VOID_P 4", 0),
        ("#define Py_DEBUG", 0),
    ],
    ids=["tested", "15-bit digits", "a newer Python", "32 bits", "debug"],
)
def test_internals_are_used_only_where_they_were_tested(change, uses_internals):
    program = f'#include <Python.h>\n{change}\n#include "internals.h"\nUSES_INTERNALS\n'
    command = ["clang", "-E", "-P", *INCLUDES, "-"]
    output = subprocess.run(command, input=program, capture_output=True, text=True, check=True)
    assert output.stdout.split()[-1] == str(uses_internals)


def test_the_codec_passes_its_tests_on_documented_calls_alone(source, tmp_path):
    leave_out = shutil.ignore_patterns("*.so")
    for name in "ts_wire", "tests", "fuzz", "schemas":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=leave_out)
    core = tmp_path / f"ts_wire/codec/native/core{sysconfig.get_config_var('EXT_SUFFIX')}"
    options = ["-shared", "-fPIC", "-fwrapv", "-O0", "-DTS_WIRE_NO_INTERNALS"]
    subprocess.run(["clang", *options, *INCLUDES, source, "-o", core], check=True)
    program = (
        "import sys, pytest; from ts_wire.codec.native import core; assert not core.USES_INTERNALS;"
        # Unoptimised frames are several times as large.
        "sys.exit(pytest.main(['-q', 'tests/codec', '-k', 'not [python and not small_stack']))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TS_WIRE_BACKEND": "native"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def test_the_source_compiles_for_arm(source, tmp_path):
    """It needs Debian's libc6-dev-arm64-cross."""
    target = ["--target=aarch64-linux-gnu", "-isystem", "/usr/aarch64-linux-gnu/include"]
    options = ["-c", "-Werror=implicit-function-declaration", "-o", tmp_path / "core.o"]
    subprocess.run(["clang", *target, *options, *INCLUDES, source], check=True)
