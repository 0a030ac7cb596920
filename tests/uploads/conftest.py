import pytest
from mock_service import MockService


@pytest.fixture
def service(tmp_path):
    with MockService(tmp_path) as server:
        yield server
        server.shutdown()
