"""Tests against the real peers. They need what .ci/run installs, and the shared material."""

import importlib.util
import warnings

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def shared():
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def engine(shared):
    """Every public name of the released engine's wire modules."""
    spec = importlib.util.spec_from_file_location("upstream", shared / "upstream.py")
    upstream = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(upstream)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return upstream.load()
