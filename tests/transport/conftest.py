import contextlib
import tempfile

import pytest

from tests.transport.support import PATIENCE, Ranks, simulate
from ts_wire.transport import Client


@pytest.fixture(params=["internal", "gateway"])
def link(request):
    return request.param


@pytest.fixture
def client(link):
    with getattr(Client, link)(engines=2) as client:
        yield client


@pytest.fixture
def ranks(client):
    with contextlib.closing(Ranks(client.addresses)) as ranks:
        client.wait_ready(PATIENCE)
        yield ranks


@pytest.fixture
def engines(client):
    with simulate(client.addresses, ranks=2) as engines:
        client.wait_ready(PATIENCE)
        yield engines


@pytest.fixture
def short_directory():
    """An ipc path holds about 100 bytes, which pytest's own directories can exceed."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory
