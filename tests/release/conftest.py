import pytest

from tests.release.installation import RELEASES, Site


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Runs the test once for each release's folder."""
    return request.param


@pytest.fixture
def old_site(release, tmp_path, new_server, new_client):
    """The files and the broker as that release left them."""
    return Site(tmp_path, new_server, new_client).restore(release)


@pytest.fixture
def site(old_site):
    """The same, after the upgrade step."""
    return old_site.migrate()
