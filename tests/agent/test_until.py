from datetime import UTC, datetime

import pytest

from benchfleet_agent.slurm import slurms_order
from benchfleet_agent.until import seconds_until
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import parse_idle_time

NOW = datetime(2030, 1, 31, 12, 0)
IN_AN_HOUR = NOW.timestamp() + 3600
IN_UTC = datetime.fromtimestamp(IN_AN_HOUR, UTC)


@pytest.mark.parametrize(
    "text",
    [
        *("13:00", "13:00:00", "2030-01-31 13:00", "2030-01-31T13:00:00", "1h", "+1:00:00", "now+1hour", " 3600 "),
        *(f"{IN_AN_HOUR:.0f}", f"@{IN_AN_HOUR}", IN_UTC.isoformat(), f"{IN_UTC:%Y-%m-%dt%H:%M:%Sz}"),
        f"{IN_UTC:%Y-%m-%d %H:%M:%S} UTC",
    ],
)
def test_the_forms_of_a_time(text):
    assert seconds_until(text, NOW) == 3600


def test_a_time_of_day_that_has_passed_is_tomorrows():
    assert seconds_until("11:00", NOW) == 23 * 3600


@pytest.mark.parametrize(
    ("text", "problem"),
    [("2030-01-30", "has passed"), ("25:00", "no time"), ("soon", "no time"), ("", "no time"), ("9" * 13, "ten years")],
)
def test_a_bad_time_is_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        seconds_until(text, NOW)


def test_an_idle_time_of_nothing_is_refused():
    assert (parse_idle_time("10m"), parse_idle_time("Never")) == (600, float("inf"))
    with pytest.raises(InputError, match="before any job"):
        parse_idle_time("0")


def test_slurm_numbers_a_cores_threads_together_or_only_the_cores():
    cores = [[0, 2], [1, 3]]
    assert (slurms_order(cores, total=4), slurms_order(cores, total=2)) == ([0, 2, 1, 3], [0, 1])
