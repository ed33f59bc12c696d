import contextlib

import pytest

from tests.support.browser import Browser
from tests.support.cluster import Cluster
from tests.web.serving import Dashboard


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """A cluster that tests share, so each gives its jobs names of their own and leaves none running."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("shown"))) as cluster:
        cluster.add_controller()
        cluster.add_agent("mesh", "mesh-8")
        cluster.await_nodes("mesh")
        yield cluster


@pytest.fixture(scope="session")
def dashboard(shown):
    with contextlib.closing(Dashboard(shown.url)) as serving:
        yield serving


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("chromium"))) as started:
        yield started


@pytest.fixture
def browser(chromium):
    chromium.errors.clear()
    chromium.requests.clear()
    yield chromium
    chromium.open("about:blank")
    assert chromium.errors == []
    assert all(url.startswith(("http://127.0.0.1:", "about:")) for url in chromium.requests)
