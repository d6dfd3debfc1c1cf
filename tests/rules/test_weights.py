import pytest

import ts_wire as w
from ts_wire.rules import weights


def disk(path, **fields):
    return w.UpdateWeightFromDiskReqInput(model_path=path, **fields)


def bucket(names, version=None):
    return w.UpdateWeightsFromDistributedReqInput(
        names=list(names), dtype_names=[], shapes=[], weight_version=version
    )


def after(loads):
    labels = {}
    for load in loads:
        weights.apply_load(labels, load)
    return labels


@pytest.mark.parametrize(
    ("one", "other", "are_same"),
    [
        ([disk("/a")], [disk("/a", flush_cache=False, load_format="pt")], True),
        ([disk("/a")], [disk("/b")], False),
        ([disk("/a", weight_version="1")], [disk("/b", weight_version="1")], True),
        ([disk("/a", weight_version="1")], [disk("/a", weight_version="2")], False),
        ([disk("/a")], [], False),
        ([bucket("ab", "1")], [bucket("a", "1"), bucket("b", "1")], True),
        ([bucket("a"), bucket("b")], [bucket("b")], False),
        ([bucket("a", "1"), disk("/a")], [disk("/a")], True),
        ([disk("/a"), bucket("a", "1")], [disk("/a")], False),
    ],
)
def test_when_loads_give_the_same_weights(one, other, are_same):
    assert weights.are_same(after(one), after(other)) is are_same
    assert weights.are_same(after(other), after(one)) is are_same
