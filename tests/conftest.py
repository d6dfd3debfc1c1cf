import os

import pytest
from hypothesis import HealthCheck, settings

import ts_wire
from ts_wire.wire import use_backend

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")

# Many tests start Python afresh, which is far quicker with cached bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A test waits for a socket or a child for a quarter of its time."""
    return min(os.cpu_count() or 1, 8) + 1


@pytest.fixture(scope="module", params=["native", "python"])
def backend(request):
    """Runs a module's tests on each back end: `pytestmark = pytest.mark.usefixtures("backend")`."""
    if request.param == "native":
        pytest.importorskip("ts_wire.codec.native.core", reason="the native core is not built")
    use_backend(request.param)
    yield request.param
    use_backend(ts_wire.BACKEND)
