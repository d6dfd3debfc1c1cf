"""Builds the native core. It is optional: without a compiler the reference back end runs."""

import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = Path("ts_wire/codec/native")

core = Extension(
    "ts_wire.codec.native.core",
    [str(NATIVE / "core.pyx")],
    include_dirs=[str(NATIVE)],
    extra_compile_args=["-O3", "-g0", "-fno-plt"] if sys.platform == "linux" else [],
    depends=[str(header) for header in NATIVE.glob("*.h")],
)
plain_packets = Extension(
    "ts_wire.capture.formats.pcap.plain_packets",
    ["ts_wire/capture/formats/pcap/plain_packets.pyx"],
    extra_compile_args=["-g0"] if sys.platform == "linux" else [],
)
extensions = cythonize([core, plain_packets], build_dir="build/cython")  # type: ignore[no-untyped-call]
for extension in extensions:
    extension.optional = True  # cythonize drops this flag
setup(ext_modules=extensions)
