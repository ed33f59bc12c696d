import itertools

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from benchfleet_proto.matrix import cell_bound, cells
from benchfleet_proto.spec import Matrix, Override, holds


def axes(**values):
    return {key: [{key: value} for value in listed] for key, listed in values.items()}


def test_no_matrix_is_one_cell():
    assert cells(None) == cells(Matrix()) == [{}]
    assert cell_bound(None) == cell_bound(Matrix()) == 1


def test_the_order_is_fixed_and_survives_storage():
    """Journals rely on this order. A change would give stored jobs other parameters."""
    stored = msgspec.msgpack.encode(Matrix(axes=axes(z=[2, 1], a=["y", "x"])))
    assert [list(cell.items()) for cell in cells(msgspec.msgpack.decode(stored, type=Matrix))] == [
        [("z", 2), ("a", "y")],
        [("z", 2), ("a", "x")],
        [("z", 1), ("a", "y")],
        [("z", 1), ("a", "x")],
    ]


def test_the_last_override_wins_and_exclude_does_not_see_it():
    matrix = Matrix(
        axes=axes(n=[1, 2, 3]),
        exclude=[{"n": ["2"]}],
        overrides=[Override(where={}, values={"x": "all"}), Override(where={"n": [3]}, values={"x": "last", "n": 2})],
    )
    assert cells(matrix) == [{"n": 1, "x": "all"}, {"n": 2, "x": "last"}]
    assert matrix.axes == axes(n=[1, 2, 3])


def test_the_bound_needs_no_expansion():
    assert cell_bound(Matrix(axes=axes(**{f"k{i}": range(10) for i in range(30)}))) == 10**30


SMALL = st.sampled_from([0, 1, "1", True, "x"])
CONDITIONS = st.dictionaries(
    st.sampled_from(["a", "a_x", "b", "c", "nowhere"]), st.lists(SMALL, max_size=3), max_size=2
)


@given(
    a=st.lists(st.fixed_dictionaries({"a": SMALL}, optional={"a_x": SMALL}), max_size=3),
    b=st.lists(SMALL, min_size=1, max_size=3),
    exclude=st.lists(CONDITIONS, max_size=3),
    overrides=st.lists(
        st.builds(Override, where=CONDITIONS, values=st.dictionaries(st.sampled_from("bc"), SMALL)), max_size=3
    ),
)
def test_agrees_with_plain_loops(a, b, exclude, overrides):
    matrix = Matrix(axes={"a": a} | axes(b=b), exclude=exclude, overrides=overrides)
    expected = []
    for first, second in itertools.product(*matrix.axes.values()):
        cell = first | second
        if not any(holds(condition, cell) for condition in exclude):
            changes = [override.values for override in overrides if holds(override.where, cell)]
            expected.append(cell | {key: value for change in changes for key, value in change.items()})
    assert cells(matrix) == expected
