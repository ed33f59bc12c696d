import pytest

from benchfleet import InputError
from benchfleet.jobfile import load_job
from benchfleet_proto.spec import Precision


@pytest.mark.parametrize("precision", ["2%", " 2 %", 0.02])
def test_a_repeat_with_a_precision(precision):
    spec = load_job({"command": "true", "repeat": {"max": 20, "precision": precision}})
    assert (spec.repeat, spec.precision) == (20, Precision(least=3, half_width=0.02))


def test_the_flag_replaces_the_whole_range():
    spec = load_job({"command": "true", "repeat": {"max": 20, "precision": "2%"}}, {"repeat": "2"})
    assert (spec.repeat, spec.precision) == (2, None)


@pytest.mark.parametrize(
    ("repeat", "message"),
    [
        ({"max": 5, "precision": 2}, '"2%"'),
        ({"min": 9, "max": 5, "precision": "1%"}, "more than max"),
        ({"max": 5}, "precision"),
    ],
)
def test_a_bad_range_is_refused(repeat, message):
    with pytest.raises(InputError, match=message):
        load_job({"command": "true", "repeat": repeat})
