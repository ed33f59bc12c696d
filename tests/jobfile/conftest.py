import pytest

from benchfleet.jobfile import load_job
from benchfleet_proto.errors import InputError


@pytest.fixture
def load(tmp_path):
    """Saves a job file and reads it."""

    def load(content, name="job.toml", overrides=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(tmp_path / name, overrides or {}, **options)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The error for a job file, with its folder left out."""

    def refusal(*arguments, **options):
        with pytest.raises(InputError) as caught:
            load(*arguments, **options)
        message = str(caught.value).replace(f"{tmp_path}/", "")
        assert message.count("\n") <= 1 and len(message) < 400 and message.replace("\n", "").isprintable()
        return message

    return refusal
