import pytest
from support.releases import RELEASES, extract


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """The source of each release in turn."""
    return extract(request.param, tmp_path_factory.mktemp("release"))
