"""`compare` lists a gang's place when its nodes lay closer or further apart, and not for a move to a like switch."""

import pytest
from msgspec.structs import replace

from benchfleet.analysis import compare
from benchfleet_proto.record import NodeShare
from tests.support.records import attempt, repeats


def gang(*locations):
    """Each is a place and, after a space, an NVLink domain."""
    shares = [
        NodeShare(node=f"n{rank}", gpus=(0,), gpu_model="H100", network=place or None, nvlink_domain=domain or None)
        for rank, (place, _, domain) in enumerate(location.partition(" ") for location in locations)
    ]
    return repeats(on=replace(attempt(), nodes=shares))


@pytest.mark.parametrize(
    ("base", "new", "expected"),
    [
        (["s/a", "s/a"], ["s/a", "s/b"], ("under one switch, s/a", "under 2 switches of s (1 at a, 1 at b)")),
        (
            ["s/a", "s/b"],
            ["s/a", "t/a"],
            ("under 2 switches of s (1 at a, 1 at b)", "under no common switch (1 at s/a, 1 at t/a)"),
        ),
        ([" x", " x"], [" x", " y"], ("in one NVLink domain, x", "in 2 NVLink domains")),
        (["s/a", "s/a"], ["t/b", "t/b"], None),
        (["s/a", "s/b"], ["t/c", "t/d"], None),
        (["a x", "a x"], ["b y", "c y"], None),
        (["", ""], ["s/a", "s/b"], None),
        (["s/a"], ["s/b"], None),
    ],
)
def test_only_another_level_in_common_is_a_difference(base, new, expected):
    found = [(one.what, one.base, one.new) for one in compare(gang(*base), gang(*new)).differences]
    assert found == ([("network", *expected)] if expected else [])


def test_launches_in_several_places_are_summed_up_without_names():
    (found,) = compare(gang("a", "a") + gang("b", "b"), gang("s/a", "s/b") + gang("s/c", "s/c")).differences
    assert (found.base, found.new) == ("one switch", "a switch 1 level up, one switch")
