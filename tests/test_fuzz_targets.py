"""The fuzz targets, without a fuzzer: on their seeds, and on every input that once failed."""

import pytest

from fuzz.planted import BUGS
from fuzz.targets import TARGETS
from tests.support import DATA, ROOT


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds_and_its_finds(name):
    seeds = list(TARGETS[name].seeds())
    assert len(seeds) > 20
    finds = [path.read_bytes() for path in sorted((DATA / "fuzz").glob(f"{name}-*"))]
    for data in [b"", *seeds[:: len(seeds) // 20], *finds]:
        TARGETS[name].run(data)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_planted_bug_still_has_its_place(bug):
    assert (ROOT / bug.path).read_text().count(bug.right) == 1
