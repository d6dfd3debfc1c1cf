import pytest

from tests.client.http.mocks import Servers


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.delenv("TS_WIRE_TOKEN", raising=False)
    with Servers() as servers:
        yield servers
