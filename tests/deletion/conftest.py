import pytest

from tests.support.cluster import two_nodes


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Shared, so its tests name their jobs apart and restart nothing."""
    with two_nodes(tmp_path_factory.mktemp("fleet")) as parts:
        yield parts


@pytest.fixture(autouse=True)
def own_folder(tmp_path_factory, monkeypatch):
    """Apart from any cluster's folder, all of which is searched."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))


@pytest.fixture(autouse=True)
def as_the_clients_owner(private_environment, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_OWNER", "tester")
