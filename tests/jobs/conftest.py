import pytest

from tests.jobs.library import as_admin, fill, serving


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data")


@pytest.fixture
def http(data):
    with serving(data) as http:
        yield as_admin(http)
