"""When two engines have the same weights, as far as their loads show.

A load is known by its version. Without one it is known by where it reads from, and a broadcast has
only the empty label. How it loads, and whether it flushes the cache, make no difference. A
broadcast replaces only the parameters that it names, so each parameter has a label of its own.
"""

from typing import TypeAlias

from ts_wire.rules.states import WeightLoad, version_of

# For each parameter, the label of its last load. It is empty before any load.
Labels: TypeAlias = dict[str, str]
# Stands for every parameter that no later load has named.
WHOLE_MODEL = ""


def label_of(load: WeightLoad) -> str:
    return version_of(load) or str(getattr(load, "model_path", getattr(load, "version", "")))


def apply_load(labels: Labels, load: WeightLoad) -> None:
    """Change an engine's labels, in place, for a load that it has carried out."""
    names = getattr(load, "names", None)
    if names is None:
        labels.clear()
    labels.update(dict.fromkeys([WHOLE_MODEL] if names is None else names, label_of(load)))


def missed_label(labels: Labels, other: Labels) -> str | None:
    """Return the label of a load that shows in `labels` and not in `other`, if there is one."""
    whole = other.get(WHOLE_MODEL)
    return next(
        (new for name, new in reversed(labels.items()) if other.get(name, whole) != new), None
    )


def are_same(labels: Labels, other: Labels) -> bool:
    return missed_label(labels, other) is None and missed_label(other, labels) is None
