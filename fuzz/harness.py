"""Builds a copy of the package with sanitizers and coverage, and runs targets in it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import atheris

from fuzz.targets import TARGETS

ROOT = Path(__file__).parent.parent
_SANITIZE = "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
_READERS_OF_BYTES = ("decoder", "drop_in", "kernels", "batches")
# One input may take this long, and the process this much memory.
_CAPS = ["-timeout=10", "-rss_limit_mb=2048", "-malloc_limit_mb=256"]


def copy_sources(folder: Path) -> None:
    leave_out = shutil.ignore_patterns("*.so", "__pycache__")
    for name in "ts_wire", "fuzz", "schemas", "tests/data":
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / name, folder / name, ignore=leave_out)
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy2(ROOT / name, folder)


def build(folder: Path) -> None:
    compiler = {"CC": "clang", "LDSHARED": "clang -shared", "CFLAGS": f"{_SANITIZE} -fwrapv"}
    compiler["TS_WIRE_CFLAGS"] = "-O1 -gline-tables-only"
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, env=os.environ | compiler, check=True)
    if not list(folder.glob("ts_wire/codec/native/core*.so")):
        raise SystemExit("the native core did not build: fuzzing needs clang")


@dataclass(frozen=True)
class Result:
    target: str
    passed: bool
    log: str

    def __str__(self) -> str:
        if self.passed:
            inputs, seconds = re.findall(r"^Done (\d+) runs in (\d+)", self.log, re.M)[-1]
            return f"{self.target}: {int(inputs):,} inputs in {seconds} s, nothing found"
        causes = re.findall(r"^(?:SUMMARY: [AU].*|\w*Error\b.*|.*runtime error.*)", self.log, re.M)
        saved = re.findall(r"Test unit written to (\S+)", self.log)
        return f"{self.target}: FAILED {' '.join(causes[:1])[:200]} {' '.join(saved)}"


def run(folder: Path, target: str, options: list[str]) -> Result:
    """Fuzz one target. Its corpus stays in `folder`, so the next run goes on from there."""
    corpus = folder / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in TARGETS[target].seeds():
        (corpus / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    environment = os.environ | {
        "LD_PRELOAD": str(Path(atheris.path()) / "asan_with_fuzzer.so"),
        # Python frees little at exit; fuzz/leaks.py looks for leaks instead.
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=4:malloc_context_size=0",
        # With malloc the sanitizer sees each object's bounds, at a quarter of the speed.
        "PYTHONMALLOC": "malloc" if target in _READERS_OF_BYTES else "pymalloc",
        "PYTHONHASHSEED": "0",
        "TS_WIRE_BACKEND": "native",
    }
    command = [sys.executable, "-m", "fuzz.worker", target, str(corpus), *_CAPS, *options]
    command.append(f"-max_len={TARGETS[target].longest_input}")
    command.append(f"-artifact_prefix={folder / target}-")
    log = folder / f"{target}.log"
    with log.open("wb") as output:
        done = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output)
    return Result(target, done.returncode == 0, log.read_text(errors="replace"))
