"""What each role may do to jobs and nodes, through the client and a real server."""

import contextlib
import json

import msgspec
import pytest

from benchfleet import AccessError, AsyncClient, Client, InputError
from benchfleet.jobfile import load_job
from benchfleet_proto import api
from benchfleet_proto.experiments import LaunchOrder
from benchfleet_proto.logins import Caller
from benchfleet_proto.spec import Origin
from tests.support.waiting import until
from tests.web.serving import Dashboard

BOB = "Bob.Lee@example.org"
SPEED = ["echo", "::metric speed 5 t/s"]
ANNS = "belongs to ann, and Bob.Lee@example.org is not an admin"


def test_the_owner_is_the_login_whatever_the_shell_says(team):
    done = team.cli(BOB, "run", "--json", "--", "true", USER="ann", BENCHFLEET_OWNER="ann")
    assert json.loads(done.stdout)["owner"] == BOB


async def test_the_owner_is_the_login_whatever_the_request_says(team):
    async with team.fleet.connect(BOB) as bob:

        async def ask(request, answer):
            reply = await bob.nats.request(Caller("operator", BOB).requests, msgspec.json.encode(request), 30)
            return api.read_reply(reply.data, answer)

        receipt = await ask(
            api.Submit(key="k", spec=load_job(["sleep", "600"]), origin=Origin(owner="ann")), api.Receipt
        )
        anns = team.ann.submit(["sleep", "600"])
        with pytest.raises(InputError, match=ANNS):
            await ask(api.Cancel(ranges=[(anns.submission, anns.submission)], owner="ann"), list)
        await ask(api.Cancel(ranges=[(receipt.submission, receipt.submission)], owner="ann"), list)
    (record,) = team.ann.wait(receipt)
    assert (record.owner, record.reason.text) == (BOB, f"cancelled by {BOB}")
    assert team.ann.cancel(anns)


def test_a_file_that_claims_another_role_or_name_gains_nothing(team, tmp_path):
    text, claim = team.fleet.creds("vera").read_text(), tmp_path / "claim.toml"
    claim.write_text(text.replace('"viewer"', '"Admin"'))
    with Client(creds=claim) as client, pytest.raises(AccessError, match="vera has the role viewer"):
        client.drain("gpu1")
    for changed in (
        text.replace('owner = "vera"', 'owner = "ada"'),
        text.replace("owner =", "#").replace("role =", "#"),
    ):
        claim.write_text(changed)
        with Client(creds=claim) as client, pytest.raises(AccessError, match="not allowed"):
            client.drain("gpu1")
    assert team.vera.nodes()[0].state == "ready"


def test_an_operator_cancels_only_their_own_and_a_mixed_range_changes_nothing(team):
    bobs, anns = (client.submit(["sleep", "600"]).submission for client in (team.bob, team.ann))
    done = team.cli(BOB, "cancel", f"{bobs}-{anns}")
    assert done.returncode == 2 and f"job {anns} {ANNS}" in done.stderr
    assert {job.state for job in team.vera.jobs(bobs, anns)} <= {"queued", "running"}
    assert team.bob.cancel(bobs) and team.ada.cancel(anns)
    assert team.ann.wait(anns)[0].reason.text == "cancelled by ada"


@pytest.mark.parametrize("admin", ["ada", "operator"])
def test_a_retry_is_for_the_owner_or_an_admin_and_keeps_the_owner(team, admin):
    (failed,) = team.ann.run(["false"], max_attempts=1)
    with pytest.raises(InputError, match=ANNS):
        team.bob.retry(failed)
    (again,) = team.ann.wait(team.client(admin).retry(failed))
    assert (again.owner, again.retry_of) == ("ann", failed.id)
    assert team.ann.wait(team.ann.retry(again))[0].owner == "ann"


def test_resuming_never_takes_over_anothers_unfinished_job(team):
    anns = team.ann.submit(["sleep", "600"], name="shared")
    bobs = team.bob.submit(["sleep", "600"], name="shared", resume=True)
    assert (bobs.count, bobs.reused) == (1, [])
    assert team.bob.cancel("shared") == [(bobs.submission, bobs.submission)]
    assert team.ann.cancel("shared") == [(anns.submission, anns.submission)]


def test_reparse_changes_only_ones_own_and_a_dry_run_is_for_all(team):
    first, anns, last = (client.run(["echo", "rate 7"], repeat=2) for client in (team.bob, team.ann, team.bob))
    patterns = {"metrics": {"rate": {"pattern": r"rate (\d+)"}}}
    for selector in (anns[1].id, f"{first[0].id}-{last[0].id}", f"{first[0].id},{anns[1].id}"):
        with pytest.raises(InputError, match=ANNS):
            team.bob.reparse(selector, patterns)
    assert team.vera.reparse(anns[0].id, patterns, dry_run=True).changed == 1
    assert [job.reparsed for job in team.vera.jobs(*first, *anns)] == [None] * 4
    assert team.bob.reparse(f"{first[0].id},{last[1].id}", patterns).changed == 2
    assert team.ada.reparse(anns[0].id, patterns).changed == 1


def test_levels_are_accepted_by_the_owner_of_the_latest_run_or_an_admin(team):
    team.ann.run(SPEED, name="gated")
    with pytest.raises(InputError, match=ANNS):
        team.bob.accept("gated")
    with pytest.raises(AccessError, match="vera has the role viewer"):
        team.vera.accept("gated")
    team.ann.accept("gated")
    team.ada.accept("gated")
    assert team.vera.history("gated").series


async def test_an_experiment_takes_trials_only_from_its_owner(team):
    job = {"command": ["echo", "::metric speed ${n} t/s"], "matrix": {"n": [1, 2]}, "name": "search"}
    number = team.ann.tune(job, metric="speed").experiment
    assert {record.owner for record in team.vera.jobs(f"@{number}")} == {"ann"}
    trial = api.SubmitTrial(
        key="t", experiment=number, launches=[LaunchOrder(params={"n": 1}, repeat=1)], max_attempts=1
    )
    async with AsyncClient(creds=team.fleet.creds(BOB)) as bob:
        for request in (trial, api.GiveUpLaunches(experiment=number, ranges=[])):
            with pytest.raises(InputError, match=f"experiment @{number} {ANNS}"):
                await bob._channel.call(request, object)
    assert team.bob.tune(job, metric="speed", resume=True).experiment != number


async def test_a_viewers_dashboard_draws_an_experiment_and_gets_none_of_its_secrets(team):
    job = {
        "command": ["echo", "::metric speed ${n} t/s"],
        "matrix": {"n": [1, 2]},
        "env": {"API_TOKEN": "hunter2hunter2"},
    }
    number = team.ann.tune(job, metric="speed", name="with-token").experiment
    async with AsyncClient(creds=team.fleet.creds("vera")) as vera:
        views = await vera._channel.call(api.FindExperiment(id=number), list[api.ExperimentView])
    assert views and "hunter2" not in repr(views)
    with contextlib.closing(Dashboard(None, f"--creds={team.fleet.creds('vera')}")) as dashboard:
        assert dashboard.value("sweep", id=number)["experiment"]["launches"] > 0


def test_only_the_owner_or_an_admin_pauses_and_changes(team):
    anns = team.ann.submit(["sleep", "600"], repeat=2, max_parallel=1)
    for selector in (anns.submission + 1, f"@{anns.submission}"):
        with pytest.raises(InputError, match=ANNS):
            team.bob.pause(selector)
        with pytest.raises(InputError, match=ANNS):
            team.bob.change(selector, priority=5)
        with pytest.raises(AccessError, match="vera has the role viewer"):
            team.vera.unpause(selector)
    team.ann.pause(anns)
    assert team.vera.show(anns.submission + 1).reason.code == "paused"
    team.ada.unpause(anns)
    assert team.vera.show(anns.submission + 1).reason.code != "paused"
    team.ann.cancel(anns)


def test_an_operator_imports_ships_and_fetches_and_a_viewer_reads_it_all(team, tmp_path):
    (tmp_path / "m1.log").write_text("::metric speed 5 t/s\n")
    team.bob.import_logs(tmp_path, name="earlier", pattern="{model}.log")
    (imported,) = team.vera.jobs("earlier")
    assert (imported.owner, team.vera.logs(imported)) == (BOB, b"::metric speed 5 t/s\n")

    file = tmp_path / "job.toml"
    file.write_text('command = "cp m1.log out; seq 500000"\nfiles = ["m1.log"]\nartifacts = ["out"]\n')
    receipt = team.ann.submit(file)
    assert b"".join(team.vera.iter_logs(receipt, follow=True)).split() == [b"%d" % n for n in range(1, 500_001)]
    for client in (team.vera, team.bob):
        client.artifacts(receipt, folder=tmp_path / client.owner)
        assert (tmp_path / client.owner / str(receipt.submission) / "out").read_text() == "::metric speed 5 t/s\n"
    assert team.cli("vera", "doctor", "--json").stdout.count('"check":"nodes","status":"ok"') == 1


def test_a_viewer_changes_nothing(team, tmp_path):
    (job,) = team.ann.run(SPEED)
    (tmp_path / "m.log").write_text("done\n")
    (tmp_path / "job.toml").write_text('command = "true"\nfiles = ["m.log"]\n')
    vera = team.vera
    for refused in (
        lambda: vera.submit(["true"]),
        lambda: vera.submit(["true"], name="again", resume=True),
        lambda: vera.submit(tmp_path / "job.toml"),
        lambda: vera.cancel(job),
        lambda: vera.retry(job),
        lambda: vera.reparse(job),
        lambda: vera.import_logs(tmp_path, name="mine", pattern="{model}.log"),
        lambda: vera.tune({"command": SPEED, "matrix": {"n": [1, 2]}}, metric="speed"),
    ):
        with pytest.raises(AccessError, match="vera has the role viewer, and only an operator or an admin may"):
            refused()
    assert vera.jobs(recent=1) == [team.ann.show(job)]


@pytest.mark.parametrize("who", ["vera", "ann"])
def test_only_an_admin_looks_after_nodes_and_backups(team, who, tmp_path):
    client = team.client(who)
    for method, argument in [
        *((one, "gpu1") for one in (client.drain, client.resume, client.forget)),
        (client.backup, tmp_path),
    ]:
        with pytest.raises(AccessError, match=f"{who} has the role .*, and only an admin may"):
            method(argument)


@pytest.mark.parametrize("admin", ["ada", "operator"])
def test_an_admin_drains_and_backs_up(team, admin, tmp_path):
    client = team.client(admin)
    assert (client.drain("gpu1").state, client.resume("gpu1").state) == ("draining", "ready")
    client.backup(tmp_path / "saved")
    with pytest.raises(AccessError, match="only an admin may restore"):
        team.ann.restore(tmp_path / "saved")


def test_a_denied_request_does_not_wait_for_its_timeout(team, monkeypatch):
    monkeypatch.setattr("benchfleet.client.channel.FIRST_TIMEOUT_SECONDS", 3600)
    with pytest.raises(AccessError, match="a subscriber's are for `subscribe` and `events`"):
        team.client("subscriber").jobs()


def test_a_new_role_is_in_force_with_the_old_file_and_the_open_connection(team, tmp_path):
    team.change("--user", "zoë", "--role", "viewer")
    (kept := tmp_path / "zoe.toml").write_text(team.fleet.creds("zoë").read_text())
    with Client(creds=kept) as zoe:
        assert zoe.nodes()
        team.change("--user", "zoë", "--role", "admin")
        (job,) = zoe.run(["echo", "hello"])
        assert (job.owner, zoe.resume("gpu1").state) == ("zoë", "ready")
        team.change("--user", "zoë", "--role", "viewer")
        with pytest.raises(AccessError, match="zoë has the role viewer"):
            zoe.retry(job)
        assert zoe.logs(job) == b"hello\n"


def test_revoking_a_user_ends_their_attached_run_and_nobody_elses(team, tmp_path):
    team.change("--user", "leaver")
    gated = ["run", "--", "sh", "-c", f"echo started; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo ended"]
    with team.started("ann", *gated) as anns, team.started("leaver", *gated) as leavers:
        assert anns.stdout.readline() == leavers.stdout.readline() == "started\n"
        team.change("--revoke", "LEAVER")
        assert leavers.wait(60) == 3 and "refused the credentials" in leavers.stderr.read()
        (tmp_path / "go").touch()
        assert (anns.stdout.read(), anns.wait(60)) == ("ended\n", 0)
    until(lambda: {job.state for job in team.ada.jobs(recent=2)} == {"succeeded"})


def test_only_the_owner_or_an_admin_deletes(team):
    bobs, anns, other = (client.run(SPEED)[0].id for client in (team.bob, team.ann, team.ann))
    for flags in ([f"{bobs}-{anns}"], [anns, "--logs-only"]):
        done = team.cli(BOB, "delete", "--yes", *flags)
        assert done.returncode == 2 and ANNS in done.stderr
    with pytest.raises(AccessError, match="vera has the role viewer"):
        team.vera.delete(anns)
    assert all(team.vera.logs(job) for job in (bobs, anns))
    team.ann.delete(anns)
    team.ada.delete(other)
    assert [job.id for job in team.vera.jobs(f"{bobs}-{other}")] == [bobs]
