import contextlib
import json
import threading
from types import SimpleNamespace

import pytest

from benchfleet.cli.main import main
from tests.endpoint.mock_server import MockServer


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("CONCURRENCIES", "REQUEST_COUNT", "OPENAI_API_KEY", "NNODES"):
        monkeypatch.delenv(name, raising=False)


@contextlib.contextmanager
def _serving():
    mock = MockServer()
    threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
    yield mock
    mock.released.set()
    mock.die()


@pytest.fixture
def server():
    with _serving() as mock:
        yield mock


@pytest.fixture
def other_server():
    with _serving() as mock:
        yield mock


@pytest.fixture
def saved(tmp_path):
    """Save a dataset, from its text or from a list of JSON lines. Its name says nothing of its format."""

    def save(content, name="data"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def command(capsys):
    def run(*flags):
        status = main(["endpoint", *map(str, flags)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def bench(command, server, results):
    """A small run against the mock. Later flags override these."""

    def run(*flags, plots=False):
        where = ["--benchmark-name", "run", "--endpoint-url", server.url, "--output-dir", results]
        lengths = ["--isl", 20, "--std", 0, "--osl", 6]
        done = command(*where, *lengths, "--json", *([] if plots else ["--no-plots"]), *flags)
        done.levels = [json.loads(line) for line in done.out.splitlines()]
        return done

    return run


@pytest.fixture
def stored_requests(results):
    return lambda level: [json.loads(line) for line in (results / "run" / level / "requests.jsonl").open().readlines()]
