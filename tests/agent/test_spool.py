"""Masking, however the output is cut."""

from hypothesis import given
from hypothesis import strategies as st

from benchfleet_agent.keeper.spool import Masker


def mask(secrets, pieces):
    masker = Masker(secrets)
    return b"".join(masker.feed(piece.encode()) for piece in pieces) + masker.finish()


@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3), st.lists(st.text("abc", max_size=6)))
def test_cuts_change_nothing_and_no_secret_is_left(secrets, pieces):
    masked = mask(secrets, pieces)
    assert masked == mask(secrets, ["".join(pieces)])
    assert not any(secret.encode() in masked for secret in secrets)


def test_a_finished_line_is_not_held_back():
    assert Masker(["secret"]).feed(b"a line\nsec") == b"a line\n"


def test_each_line_of_a_key_is_masked():
    assert mask(["first-line\nsecond-line"], ["  first-line\r\n  second-line\r\n"]) == b"  ***\r\n  ***\r\n"
