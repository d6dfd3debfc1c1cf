from tests.transport.conftest import client, engines, link, ranks, short_directory  # noqa: F401
