import pytest

from benchfleet_proto.errors import InputError
from benchfleet_proto.units import format_duration, format_size, parse_duration, parse_size

DURATIONS = {90: 90, " 90 ": 90, "1h30m": 5400, "1H 30 min": 5400, "1.5h": 5400, "1:30:00": 5400, "250ms": 0.25}
SIZES = {"40GB": 40 * 10**9, "40 GiB": 40 << 30, "40g": 40 << 30, "512Mi": 512 << 20, "16.1GB": 16_100_000_000, 0: 0}


@pytest.mark.parametrize(("text", "seconds"), [*DURATIONS.items(), ("2\u00a0minutes", 120), ("1 week", 604_800)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("parse", [parse_duration, parse_size])
@pytest.mark.parametrize(
    "text",
    ["", "-1", "nan", "1,5", "1:30", "1h30", "5 parsecs", True, "9" * 30, "9" * 10**6],
    ids=lambda text: str(text)[:10],
)
def test_what_is_ambiguous_or_absurd_is_refused_briefly(parse, text):
    with pytest.raises(InputError) as caught:
        parse(text)
    assert len(str(caught.value)) < 200


def test_formatting():
    assert list(map(format_duration, [0.25, 1.5, 59.99, 90, 3600, 5400])) == [
        "250ms",
        "1.5s",
        "1m",
        "1m30s",
        "1h",
        "1h30m",
    ]
    assert list(map(format_size, [512, 1536, 40 << 30])) == ["512 B", "1.5 KiB", "40 GiB"]
