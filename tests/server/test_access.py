"""The table of what each request needs, and the subjects that prove who sent it."""

from typing import get_args

import pytest

from benchfleet.server.api.access import NEEDS
from benchfleet_proto import api
from benchfleet_proto.logins import Caller


def test_every_request_has_a_row_and_every_refusal_a_sentence():
    assert set(NEEDS) == set(get_args(api.AnyRequest))
    assert [request for request, need in NEEDS.items() if need.role != "viewer" and not need.action] == []


@pytest.mark.parametrize("name", ["ann", "Ann.Lee@example.org", "zoë", "a~b", "a%7Eb", "a *>", "requests"])
def test_a_name_comes_back_from_its_subject(name):
    caller = Caller("viewer", name)
    assert Caller.of_request(caller.requests) == caller
    assert caller.requests.isascii() and caller.requests.count(".") == 3 and not set(" *>") & set(caller.requests)
