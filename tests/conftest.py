import pytest

from jaxpack._core.runtime.warn import SAID
from tests.jaxpack.core.columns.backends import Recorder, backend_named


@pytest.fixture(params=["jax", "numpy", "torch"], scope="session")
def backend(request):
    return backend_named(request.param)


@pytest.fixture
def model():
    return Recorder()


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    SAID.clear()
