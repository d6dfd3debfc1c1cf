"""What may stay of each field, by its name. Whatever is not listed here is blanked.

So a field that a message gains, or that another engine has, is safe until its dialect lists it.
"""

import functools
import re

from ts_wire.capture.dialects import privacy
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.fields import fields_of
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.dialects.recognition import DIALECTS
from ts_wire.rules.requests import TORCH_DTYPES
from ts_wire.tensor.dtypes import DTYPES

_TREATMENTS = {
    name: treatment
    for declared in (privacy.SHARED_FIELDS, *(dialect.PUBLIC_FIELDS for dialect in DIALECTS))
    for treatment, names in declared.items()
    for name in names.split()
}
_COUNT = re.compile(r"(num|max|min)_\w+|\w+_(size|rank|index|len|port|pages|time)")


@functools.lru_cache(maxsize=4096)
def treatment_of(name: str) -> Treatment:
    if name in _TREATMENTS:
        return _TREATMENTS[name]
    return Treatment.NUMBER if _COUNT.fullmatch(name) else Treatment.BLANK


def public_words(catalog: Catalog) -> frozenset[str]:
    """Return the words that belong to the protocol, and so tell nothing about its user."""
    words = {*privacy.SHARED_WORDS.split(), *_TREATMENTS, *DTYPES, *TORCH_DTYPES}
    words |= {f"torch.{name}" for name in TORCH_DTYPES}
    for dialect in catalog.dialects:
        words.update(dialect.PUBLIC_WORDS.split())
        for name, cls in dialect.classes.items():
            words |= {name, *(field.name for field in fields_of(cls))}
    return frozenset(words)
