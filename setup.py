"""Builds every Cython module of the package. Each is optional: without it, Python does its work.

Three variables change the build:

- `TS_WIRE_BACKEND=native` makes a failed compilation an error.
- `TS_WIRE_CFLAGS` has the last word on the compiler's flags. With `-O0` a build is far quicker.
- `CYTHON_CACHE_DIR` lets several builds share the C that Cython generates.
"""

import os
import shlex
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# The headers of the codec's core serve the other modules too.
NATIVE = Path("ts_wire/codec/native")
FLAGS = ["-O3", "-g0", "-fno-plt"] if sys.platform == "linux" else []


def extension_of(source: Path) -> Extension:
    folders = list(dict.fromkeys([source.parent, NATIVE]))
    return Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[folder.as_posix() for folder in folders],
        extra_compile_args=FLAGS + shlex.split(os.environ.get("TS_WIRE_CFLAGS", "")),
        depends=sorted(header.as_posix() for folder in folders for header in folder.glob("*.h")),
    )


# Cython's worker processes may import this file again.
if __name__ == "__main__":
    # The core takes longest, so it starts first.
    sources = sorted(Path("ts_wire").rglob("*.pyx"), key=lambda path: (path.parent != NATIVE, path))
    workers = min(len(sources), os.cpu_count() or 1)
    extensions = cythonize(  # type: ignore[no-untyped-call]
        list(map(extension_of, sources)),
        build_dir="build/cython",
        nthreads=workers,
        cache="CYTHON_CACHE_DIR" in os.environ,
    )
    for extension in extensions:
        # Set here, since cythonize drops this flag.
        extension.optional = os.environ.get("TS_WIRE_BACKEND") != "native"
    setup(ext_modules=extensions, options={"build_ext": {"parallel": workers}})
