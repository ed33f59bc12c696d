import json
from itertools import count
from typing import NamedTuple

import pytest

from benchfleet.cli.main import main
from tests.support.records import save


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def words(self):
        """Its lines, without the padding of columns."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command with no cluster. A list of records stands for a file that holds them."""
    monkeypatch.chdir(tmp_path)
    numbers = count(1)

    def run(*arguments):
        words = [
            save(tmp_path / f"{next(numbers)}.json", word).name if isinstance(word, list) else str(word)
            for word in arguments
        ]
        status = main(words)
        return Done(status, *capsys.readouterr())

    return run
