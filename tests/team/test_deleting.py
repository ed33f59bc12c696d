"""Who may delete, and how each login hears of it."""

import json

import pytest

from benchfleet import InputError
from benchfleet_proto.deletions import DeletionPlan


def test_an_operator_deletes_only_their_own(team):
    (own,), (other,) = (client.run(["true"], name="whose") for client in (team.ann, team.bob))
    assert team.cli("vera", "delete", own.id, "--yes").returncode == 3
    for what in ([own, other], f"@{other.id}", DeletionPlan(jobs=[(other.id, other.id)])):
        with pytest.raises(InputError, match="belongs to Bob"):
            team.ann.delete(what)
    assert team.ann.jobs(own, other) == [own, other]
    assert team.ann.delete("whose").jobs == [(own.id, own.id)]
    assert team.ada.delete(other).job_files == 1


@pytest.mark.parametrize("who", ["ann", "vera", "subscriber"])
def test_a_subscriber_that_was_away_hears_of_a_deletion_once(team, who):
    name = f"gone-{who}"
    command = ["subscribe", name, "--name", name, "--json", "--deletions"]

    def lines_through(record):
        with team.started(who, *command) as subscriber:
            lines = [json.loads(subscriber.stdout.readline())]
            while lines[-1].get("id") != record.id:
                lines.append(json.loads(subscriber.stdout.readline()))
            subscriber.terminate()
            subscriber.wait(30)
        return [(line["jobs"], line["by"]) for line in lines if line.get("type") == "deletion"]

    lines_through(first := team.ann.run(["true"], name=name)[0])
    team.ann.delete(first)
    assert lines_through(team.ann.run(["true"], name=name)[0]) == [([[first.id, first.id]], "ann")]
    assert lines_through(team.ann.run(["true"], name=name)[0]) == []
