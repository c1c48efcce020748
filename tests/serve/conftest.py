import pytest

from tests.serve.servers import running_backend


@pytest.fixture
def backend():
    with running_backend() as backend:
        yield backend
